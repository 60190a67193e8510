resource "gpucloud_share" "datasets" {
  name = "datasets"
  size = "20G"
}

resource "gpucloud_volume" "checkpoints" {
  name = "checkpoints"
  size = "10G"
}

resource "gpucloud_vm" "prepare" {
  name   = "prepare"
  shares = ["${gpucloud_share.datasets.id}:/data"]
}

resource "gpucloud_volume_attachment" "checkpoints" {
  volume = gpucloud_volume.checkpoints.id
  vm     = gpucloud_vm.prepare.id
  path   = "/checkpoints"
}
