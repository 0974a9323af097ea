#include "ops/cpu/cores.h"

#include <gmock/gmock.h>

#include <fstream>
#include <mutex>
#include <set>

#include "ops/cpu/workers.h"

namespace hvd::test {
namespace {

using ops::Extent;
using ops::cpu::Workers;

class Quota : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "hvdcpp-cgroup-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root_ = pattern;
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << "\n";
  }
  int cores() const { return ops::cpu::quota(root_).value_or(kUnlimited); }

  static constexpr int kUnlimited = -1;

 private:
  std::filesystem::path root_;
};

TEST_F(Quota, IsUnlimitedWithoutFilesOrLimits) {
  EXPECT_EQ(cores(), kUnlimited);
  write("proc/self/cgroup", "0::/");
  write("sys/fs/cgroup/cpu.max", "max 100000");
  EXPECT_EQ(cores(), kUnlimited);
}

TEST_F(Quota, IsTheLeastOfAllAncestorsRoundedDownToAtLeastOne) {
  write("proc/self/cgroup", "0::/pod/job");
  write("sys/fs/cgroup/pod/job/cpu.max", "800000 100000");
  EXPECT_EQ(cores(), 8);
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000");
  EXPECT_EQ(cores(), 2);
  write("sys/fs/cgroup/cpu.max", "10000 100000");
  EXPECT_EQ(cores(), 1);
}

TEST_F(Quota, ReadsTheCpuControllerOfVersionOne) {
  write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/not/mounted/here");
  write("sys/fs/cgroup/cpuset/cpu.max", "100000 100000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cores(), kUnlimited);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000");
  EXPECT_EQ(cores(), 3);
}

TEST(Workers, SharesCoverTheExtentOnceAndSplitNoCacheLine) {
  ASSERT_EQ(Workers::unavailable(), "");
  constexpr size_t kGrain = Workers::kGrain;
  for (const size_t threads : {1, 2, 3}) {
    Workers workers(static_cast<int>(threads));
    for (const size_t size : {size_t{4}, 2 * kGrain - 4, 2 * kGrain, 7 * kGrain + 4}) {
      std::mutex mutex;
      std::set<std::pair<size_t, size_t>> shares;
      workers.spread({128, size}, [&](Extent share) {
        const std::scoped_lock lock(mutex);
        EXPECT_TRUE(shares.emplace(share.offset, share.end()).second);
      });
      EXPECT_EQ(shares.size(), std::clamp<size_t>(size / kGrain, 1, threads));
      size_t covered = 128;
      for (const auto& [offset, end] : shares) {
        EXPECT_EQ(offset, covered);
        EXPECT_EQ(offset % 64, 0U);
        covered = end;
      }
      EXPECT_EQ(covered, 128 + size);
    }
  }
}

}  // namespace
}  // namespace hvd::test
