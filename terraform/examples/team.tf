resource "gpucloud_tenant" "vision" {
  name         = "vision"
  idle_timeout = "2h"
}

resource "gpucloud_quota" "vision" {
  tenant = gpucloud_tenant.vision.id
  gpus   = 8
  models = { a100 = 2 }
  disk   = "2T"
}

resource "gpucloud_user" "ci" {
  tenant = gpucloud_tenant.vision.id
  name   = "ci"
}

resource "gpucloud_token" "ci" {
  tenant = gpucloud_tenant.vision.id
  user   = gpucloud_user.ci.id
  ttl    = "30d"
  note   = "nightly builds"
}
