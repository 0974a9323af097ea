#include <gtest/gtest.h>
#include <unistd.h>

#include <map>

#include "core/launch.h"
#include "core/options.h"
#include "tests/support/errors.h"

namespace hvd::test {
namespace {

using namespace core;

/// Each test starts with an empty environment.
class Settings : public testing::Test {
 protected:
  void SetUp() override { environ = empty_.data(); }
  void TearDown() override { environ = original_; }

  static void set(std::initializer_list<std::pair<const char*, const char*>> variables) {
    for (const auto& [name, value] : variables) setenv(name, value, 1);
  }

 private:
  char** original_ = environ;
  std::array<char*, 1> empty_{};
};

TEST_F(Settings, OptionsKeepTheirDefaultsUnlessSet) {
  EXPECT_EQ(Options::from_environment().fusion_threshold, Options().fusion_threshold);
  EXPECT_EQ(Options::from_environment().start_timeout.count(), Options().start_timeout.count());
  set({{"HOROVOD_FUSION_THRESHOLD", "8589934592"},
       {"HOROVOD_CACHE_CAPACITY", "0"},
       {"HOROVOD_START_TIMEOUT", "0.25"},
       {"HVDCPP_REDUCE_THREADS", "3"}});
  const Options options = Options::from_environment();
  EXPECT_EQ(options.fusion_threshold, size_t{8} << 30);
  EXPECT_EQ(options.cache_capacity, 0U);
  EXPECT_EQ(options.start_timeout.count(), 250'000'000);
  EXPECT_EQ(options.reduce_threads, 3);
}

TEST_F(Settings, TheDefaultStartTimeoutGrowsWithTheHosts) {
  const auto seconds = [](int size, int local_size) {
    const Launch launch{.size = size, .local_size = local_size};
    return std::chrono::duration<double>(Options::for_launch(launch).start_timeout).count();
  };
  EXPECT_EQ(seconds(128, 128), 30);
  EXPECT_EQ(seconds(512, 8), 93);
  EXPECT_EQ(seconds(4, Launch::kUnknown), 33);
  EXPECT_EQ(seconds(Launch::kUnknown, Launch::kUnknown), 30);
  EXPECT_EQ(seconds(100'000, 1), 600);
  set({{"HOROVOD_START_TIMEOUT", "30"}});
  EXPECT_EQ(seconds(512, 8), 30);
}

TEST_F(Settings, HorovodsVariableChoosesOneCclUnlessABackendIsNamed) {
  set({{"HOROVOD_CPU_OPERATIONS", "MPI"}});
  EXPECT_EQ(Options::from_environment().backend, BackendChoice::kAuto);
  set({{"HOROVOD_CPU_OPERATIONS", "ccl"}});
  EXPECT_EQ(Options::from_environment().backend, BackendChoice::kCcl);
  set({{"HVDCPP_BACKEND", "auto"}});
  EXPECT_EQ(Options::from_environment().backend, BackendChoice::kAuto);
}

TEST_F(Settings, VariablesAreReadAsTheLauncherReadsThem) {
  struct Spelling {
    const char* variable;
    const char* text;
    double value;
  };
  const std::vector<Spelling> spellings = {
#include "tests/core/setting_spellings.inc"
  };
  const auto value_of = [](const std::string& variable) {
    const Options options = Options::from_environment();
    const std::map<std::string, double> values = {
        {"HVDCPP_BACKEND", static_cast<int>(options.backend)},
        {"HVDCPP_REPORT", options.report},
        {"HOROVOD_START_TIMEOUT", std::chrono::duration<double>(options.start_timeout).count()},
        {"HOROVOD_CACHE_CAPACITY", options.cache_capacity}};
    return values.at(variable);
  };
  for (const auto& [variable, text, value] : spellings) {
    SCOPED_TRACE(cat(variable, "='", text, "'"));
    set({{variable, text}});
    if (value < 0) {
      EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, cat(variable, " is '"), Options::from_environment));
    } else {
      EXPECT_EQ(value_of(variable), value);
    }
    unsetenv(variable);
  }
}

TEST_F(Settings, DisablingTheStallCheckBeatsItsLimitsAndDynamicNamesNoFile) {
  set({{"HOROVOD_STALL_CHECK_TIME_SECONDS", "5"},
       {"HOROVOD_STALL_CHECK_DISABLE", "yes"},
       {"HOROVOD_TIMELINE", "DYNAMIC"}});
  const Options options = Options::from_environment();
  EXPECT_EQ(options.stall_warning.count(), 0);
  EXPECT_EQ(options.stall_shutdown.count(), 0);
  EXPECT_EQ(options.timeline, "");
}

TEST_F(Settings, ABadNumberIsQuoted) {
  for (const char* text : {"-1", "64MB", "nan", "inf", "1e99", " "}) {
    set({{"HOROVOD_FUSION_THRESHOLD", text}});
    EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, cat("HOROVOD_FUSION_THRESHOLD is '", text, "'"),
                      Options::from_environment));
  }
}

TEST_F(Settings, WithNoLauncherThereIsOneRank) {
  set({{"RANK", "1"}, {"WORLD_SIZE", "2"}});
  EXPECT_EQ(Launch::from_environment().launcher, Launcher::kNone);
  EXPECT_EQ(Launch::from_environment().size, 1);
}

TEST_F(Settings, HvdrunMustGiveAWholeAndConsistentPlacement) {
  set({{"HVDCPP_JOB_ID", "job"}, {"HOROVOD_RANK", "4"}, {"HOROVOD_SIZE", "4"}});
  EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "did not set HOROVOD_LOCAL_SIZE", Launch::from_environment));
  set({{"HOROVOD_LOCAL_SIZE", "4"}});
  EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "HOROVOD_RANK is 4, but HOROVOD_SIZE is only 4",
                    Launch::from_environment));
  set({{"HOROVOD_RANK", "3"}});
  const Launch launch = Launch::from_environment();
  EXPECT_EQ(launch.launcher, Launcher::kHvdrun);
  EXPECT_EQ(std::vector({launch.rank, launch.size, launch.local_size}), std::vector({3, 4, 4}));
}

TEST_F(Settings, TorchrunJobsDifferByPortAndRestartButNotByRank) {
  set({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "0"}, {"WORLD_SIZE", "2"}, {"LOCAL_WORLD_SIZE", "2"}});
  EXPECT_EQ(Launch::from_environment().launcher, Launcher::kTorchrun);
  const auto is_another_job_with = [](const char* name) {
    const std::string before = Launch::from_environment().job;
    set({{name, "1"}});
    return Launch::from_environment().job != before;
  };
  EXPECT_FALSE(is_another_job_with("RANK"));
  EXPECT_TRUE(is_another_job_with("MASTER_PORT"));
  EXPECT_TRUE(is_another_job_with("TORCHELASTIC_RESTART_COUNT"));
}

}  // namespace
}  // namespace hvd::test
