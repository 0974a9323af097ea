#pragma once

struct CUstream_st;

namespace hvd::ops::cuda {

/// The same type as CUstream and cudaStream_t. Null is the default stream.
using Stream = CUstream_st*;

}  // namespace hvd::ops::cuda
