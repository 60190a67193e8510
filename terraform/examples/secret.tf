variable "hf_token" {
  type      = string
  sensitive = true
}

resource "gpucloud_secret" "hf" {
  name   = "HF_TOKEN"
  value  = var.hf_token
  shared = true
}

resource "gpucloud_vm" "notebook" {
  gpu     = "a6000"
  secrets = [gpucloud_secret.hf.name]
}
