#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <hvdcpp/torch.h>

#include "tensors.h"

namespace hvd::test {
namespace {

/// These need CUDA tensors, so a run on the CPU leaves them out.
using OnGpu = OnThreeRanks;

TEST_F(OnGpu, ResultsStayOnTheGpuBesideCpuTensors) {
  const at::Tensor rows = ones({3, 2});
  ASSERT_TRUE(rows.is_cuda());
  for (const at::Tensor& input : {rows, rows.cpu()}) {
    for (const at::Tensor& result :
         {allreduce(runtime, input), allgather(runtime, input), reducescatter(runtime, input)}) {
      EXPECT_EQ(result.device(), input.device());
      EXPECT_THAT(values(result), Each(1));
    }
  }
}

TEST_F(OnGpu, ACollectiveFollowsItsProducerAndAWaitHoldsBackTheCurrentStream) {
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  for (int turn = 0; turn < 8; ++turn) {
    const at::Tensor source = full({1 << 18}, turn + rank + 0.0);
    const at::Tensor tensor = zeros({1 << 18});
    torch::cuda::synchronize(device().index());
    c10::StreamGuard current(cuda.getStreamFromGlobalPool(device()));
    for (int delay = 0; delay < 20; ++delay) tensor.copy_(tensor.clone());
    auto handle = allreduce_async_(runtime, tensor.copy_(source));
    current.reset_stream(cuda.getStreamFromGlobalPool(device()));
    EXPECT_TRUE(handle.wait().eq(turn + 1).all().item<bool>());
  }
}

TEST_F(OnGpu, AResultIsABlockOfLibTorchsAllocator) {
  const at::Tensor rows = ones({3, 2});
  const at::Tensor result = allgather(runtime, rows);
  EXPECT_EQ(result.storage().data_ptr().get_deleter(), rows.storage().data_ptr().get_deleter());
  EXPECT_EQ(result.storage().use_count(), 1);
  EXPECT_FALSE(result.is_view());
}

TEST_F(OnGpu, NoRoomForAResultIsAnErrorOnAllRanksAfterWhichTheJobGoesOn) {
  const at::Tensor huge = ones({1}).expand({int64_t{1} << 38});
  EXPECT_THROW(allreduce(runtime, huge), OutOfMemoryError);
  // Only the root of these two has a result.
  EXPECT_THROW(reduce(runtime, huge, 1), OutOfMemoryError);
  EXPECT_THROW(gather(runtime, huge, 1), OutOfMemoryError);
  EXPECT_THAT(values(allgather(runtime, ones({1}))), ElementsAre(1, 1, 1));
}

}  // namespace
}  // namespace hvd::test
