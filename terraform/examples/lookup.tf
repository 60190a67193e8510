data "gpucloud_gpu_models" "free" {
  available = true
}

data "gpucloud_images" "all" {}

data "gpucloud_offers" "cheap" {
  gpu       = "rtx4090x2"
  max_price = "0.50"
}

output "choices" {
  value = {
    free_gpus     = { for model in data.gpucloud_gpu_models.free.models : model.name => model.free_gpus }
    nvidia_images = [for image in data.gpucloud_images.all.images : image.name if image.driver == "nvidia"]
    cheapest_pool = try(data.gpucloud_offers.cheap.offers[0].pool, null)
  }
}
