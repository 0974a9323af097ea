#pragma once

/// What the host passes to the kernels. The device compiler has no standard library, so this includes
/// nothing. Arguments travel by value in the launch, which takes 4 KiB at most and needs no copy of its own.
namespace hvd::ops::cuda {

inline constexpr unsigned kBlockThreads = 256;
/// The widest load or store, and the alignment that it needs.
inline constexpr unsigned kVectorSize = 16;
/// Whole vectors of any type.
inline constexpr unsigned kElementsPerThread = kVectorSize;
inline constexpr unsigned kBlockElements = kBlockThreads * kElementsPerThread;

/// Numbered like the real dtypes of DType.
enum class Scalar : int {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

/// to = from / divisor * factor, rounded once. Both types are integers, or both are floats.
struct Conversion {
  Scalar from = Scalar::kUInt8;
  Scalar to = Scalar::kUInt8;
  /// A whole number, for integers.
  double divisor = 1.0;
  double factor = 1.0;
};

/// A run of elements. It is converted by the blocks from the previous segment's `end_block` to its own.
struct Segment {
  const void* from;
  void* to;
  unsigned count;
  unsigned end_block;
};

struct ConvertArguments {
  static constexpr unsigned kCapacity = 168;

  Conversion conversion;
  /// How many neighbouring elements a thread takes together: a vector of the narrower type.
  unsigned run_length;
  unsigned segment_count;
  /// The segments in device memory, if they are too many for the array. Otherwise null.
  const Segment* table;
  Segment segments[kCapacity];
};

/// A copy between two layouts of one shape. The first axis runs fastest, and steps count units.
struct CopyArguments {
  static constexpr unsigned kCapacity = 64;

  struct Axis {
    long long size;
    long long from_step;
    long long to_step;
  };

  const void* from;
  void* to;
  long long count;
  Scalar unit;
  unsigned axis_count;
  Axis axes[kCapacity];
};

/// Writes `count` 8-byte words, taking the two of the pattern in turn.
struct FillArguments {
  void* to;
  long long count;
  unsigned long long pattern[2];
};

static_assert(sizeof(ConvertArguments) <= 4096 && sizeof(CopyArguments) <= 4096);

}  // namespace hvd::ops::cuda
