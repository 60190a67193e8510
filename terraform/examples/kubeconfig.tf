data "gpucloud_kubeconfig" "ml" {
  cluster = gpucloud_cluster.ml.id
}

output "kubeconfig" {
  value     = data.gpucloud_kubeconfig.ml.content
  sensitive = true
}
