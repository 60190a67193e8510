resource "gpucloud_cluster" "ml" {
  name   = "ml"
  memory = "2G"
}

resource "gpucloud_node_pool" "spot" {
  name        = "spot"
  cluster     = gpucloud_cluster.ml.id
  gpu         = "a6000x2"
  spot        = true
  max         = 4
  node_labels = { team = "vision" }
}
