resource "gpucloud_reservation" "deadline" {
  name  = "deadline"
  gpu   = "a6000x4"
  user  = "ann"
  from  = "2027-05-10T09:00:00+02:00"
  until = "2027-05-15T22:00:00+02:00"
}
