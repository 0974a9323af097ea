#include <gmock/gmock.h>

#include "ops/base/error.h"
#include "ops/mpi/communicator.h"

namespace hvd::ops::mpi {
namespace {

/// A real MPI fails a transfer only if a rank dies at just the right moment.
struct MockLibrary : Library {
  MOCK_METHOD(Flavor, flavor, (), (const, override));
  MOCK_METHOD(std::string, description, (), (const, override));
  MOCK_METHOD(bool, is_initialized, (), (override));
  MOCK_METHOD(bool, is_finalized, (), (override));
  MOCK_METHOD(void, initialize, (), (override));
  MOCK_METHOD(int, thread_level, (), (override));
  MOCK_METHOD(void, finalize, (), (override));
  MOCK_METHOD(void, before_finalize, (void (*)()), (override));
  MOCK_METHOD(Comm, world, (), (const, override));
  MOCK_METHOD(int, rank, (Comm), (override));
  MOCK_METHOD(int, size, (Comm), (override));
  MOCK_METHOD(Comm, subset, (Comm, std::span<const int>), (override));
  MOCK_METHOD(Transfer, duplicate, (Comm, Comm&), (override));
  MOCK_METHOD(void, return_errors, (Comm), (override));
  MOCK_METHOD(void, free, (Comm), (override));
  MOCK_METHOD(Transfer, send, (Comm, int, int, ConstBytes), (override));
  MOCK_METHOD(Transfer, receive, (Comm, int, int, Bytes), (override));
  MOCK_METHOD(Transfer, allgather, (Comm, ConstBytes, Bytes), (override));
  MOCK_METHOD(bool, test, (Transfer), (override));
  MOCK_METHOD(std::optional<size_t>, test_receive, (Transfer), (override));
  MOCK_METHOD(void, cancel, (Transfer), (override));
};

TEST(Transfers, OneThatHasFailedIsNeitherTestedAgainNorCancelled) {
  testing::StrictMock<MockLibrary> library;
  EXPECT_CALL(library, receive).WillOnce(testing::Return(Transfer{1})).WillOnce(testing::Return(Transfer{2}));
  EXPECT_CALL(library, test(Transfer{1})).WillOnce(testing::Throw(Error(ErrorCode::kSystem, "MPI failed")));
  EXPECT_CALL(library, cancel(Transfer{2}));

  std::array<std::byte, 4> data{};
  Transfers transfers(Communicator{.library = &library});
  for (const int peer : {1, 2}) transfers.receive(peer, Tag::kScatter, data);
  EXPECT_THROW(transfers.progress(), Error);
  EXPECT_THROW(transfers.progress(), Error);
}

}  // namespace
}  // namespace hvd::ops::mpi
