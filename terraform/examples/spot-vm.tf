resource "gpucloud_ssh_key" "laptop" {
  name       = "laptop"
  public_key = file("~/.ssh/id_ed25519.pub")
}

resource "gpucloud_vm" "train" {
  name  = "train"
  gpu   = "a6000x4"
  spot  = true
  ports = ["22"]

  # After a preemption, the next apply starts it again, with its disk.
  running = true
}

output "ssh" {
  value = "ssh -p ${gpucloud_vm.train.host_ports["22"]} ${gpucloud_vm.train.ssh_user}@${gpucloud_vm.train.host_address}"
}
