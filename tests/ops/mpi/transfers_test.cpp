#include <gmock/gmock.h>

#include "ops/base/error.h"
#include "ops/mpi/communicator.h"
#include "tests/support/mock_library.h"

namespace hvd::ops::mpi {
namespace {

/// A real MPI fails a transfer only if a rank dies at just the right moment.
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
