#pragma once

#include <gmock/gmock.h>
#include <hvdcpp/hvdcpp.h>

namespace hvd::test {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;

/// Every process of a job runs the same tests in the same order, each with a runtime of its own.
class OnThreeRanks : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(runtime.size(), 3) << "start this program with hvdrun -np 3"; }
  void TearDown() override { runtime.barrier(); }

  Runtime runtime;
  const int rank = runtime.rank();
};

/// The message of the `Expected` that `call` must throw. Unlike a matcher, it never calls it twice.
template <class Expected>
std::string message_of(const auto& call) {
  try {
    call();
  } catch (const Expected& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace hvd::test
