// An MPI application that gives the runtime a communicator of its own: the even ranks, or the odd ones.

#include <hvdcpp/hvdcpp.h>
#include <mpi.h>

#include <array>
#include <cstdio>

int main() {  // NOLINT(bugprone-exception-escape): that fails the test, as it should.
  int level = 0;
  int world_rank = 0;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, world_rank, &half);

  // It outlives MPI_Finalize, as it would in most programs.
  hvd::Runtime runtime({.comm = half, .backend = hvd::Backend::kMpi});
  std::array sum = {world_rank};
  hvd::Pending<> pending = runtime.allreduce_async(sum, {.op = hvd::Op::kSum});
  int own_sum = 0;
  MPI_Allreduce(&world_rank, &own_sum, 1, MPI_INT, MPI_SUM, half);
  pending.wait();

  std::printf("%d is %d of %d: %d %d\n", world_rank, runtime.rank(), runtime.size(), sum[0], own_sum);
  MPI_Finalize();
}
