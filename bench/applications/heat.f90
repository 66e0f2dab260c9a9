! The heat equation on a plate, with a strip of 32 columns of 128 points on each image.
! Prints heat_step, the microseconds for one step.
program heat
  implicit none
  integer, parameter :: rows = 128, columns = 32, steps = 4000
  real(8), allocatable :: u(:, :)[:]
  real(8) :: total
  integer(8) :: start, finish, rate
  integer :: step, left, right

  allocate(u(0:rows + 1, 0:columns + 1)[*])
  left = modulo(this_image() - 2, num_images()) + 1
  right = modulo(this_image(), num_images()) + 1
  u = this_image()
  sync all
  call system_clock(start, rate)
  do step = 1, steps
    u(:, 0)[right] = u(:, columns)
    u(:, columns + 1)[left] = u(:, 1)
    sync all
    u(0, 1:columns) = u(rows, 1:columns)
    u(rows + 1, 1:columns) = u(1, 1:columns)
    u(1:rows, 1:columns) = 0.25d0 * (u(0:rows - 1, 1:columns) + u(2:rows + 1, 1:columns) &
                                   + u(1:rows, 0:columns - 1) + u(1:rows, 2:columns + 1))
    sync all
  end do
  call system_clock(finish)

  ! The plate has no edge, so it keeps its heat.
  total = sum(u(1:rows, 1:columns)) / (rows * columns)
  call co_sum(total)
  if (abs(total - num_images() * (num_images() + 1) / 2d0) > 1d-6) error stop 'heat was lost'
  if (this_image() == 1) print '(a, 1x, f0.3)', 'heat_step', 1d6 * (finish - start) / rate / steps
end program
