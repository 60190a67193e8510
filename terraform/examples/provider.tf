terraform {
  required_providers {
    gpucloud = { source = "gpucloud/gpucloud" }
  }
}

# It signs in as gcloudctl does.
provider "gpucloud" {}
