#include "core/transport/mpi_tuning.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace hvd::core {
namespace {

TEST(MpiTuning, AHostHasRdmaIfOneOfItsPortsIsActive) {
  const std::filesystem::path classes = cat(testing::TempDir(), "hvdcpp-device-classes-", getpid());
  const auto add_port = [&](const char* port, const char* state) {
    std::filesystem::create_directories(classes / "infiniband" / port);
    std::ofstream(classes / "infiniband" / port / "state") << state;
  };
  EXPECT_FALSE(has_rdma(classes));
  add_port("mlx5_0/ports/1", "1: DOWN\n");
  EXPECT_FALSE(has_rdma(classes));
  add_port("mlx5_1/ports/1", "4: ACTIVE\n");
  EXPECT_TRUE(has_rdma(classes));
  std::filesystem::remove_all(classes);
}

}  // namespace
}  // namespace hvd::core
