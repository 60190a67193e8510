resource "gpucloud_pool" "garage" {
  name   = "garage"
  public = true
  tariff = "0.30"
}

# For `gpucloudd host --join` on each of its machines.
resource "gpucloud_join_token" "garage" {
  pool     = gpucloud_pool.garage.id
  ttl      = "7d"
  reusable = true
}

resource "gpucloud_offer" "rtx4090" {
  pool       = gpucloud_pool.garage.id
  gpu        = "rtx4090"
  price      = "0.40"
  spot_floor = "0.15"
}
