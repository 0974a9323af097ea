#pragma once

#include <array>
#include <cstdint>

/// The parts of the three MPI ABIs that are used. Tests compare each declaration with the real headers.
namespace hvd::ops::mpi {

/// Open MPI 4 and 5. A predefined handle is the address of the symbol that is named here.
struct OpenMpiAbi {
  using Handle = void*;
  static constexpr const char* kCommWorld = "ompi_mpi_comm_world";
  static constexpr const char* kCommSelf = "ompi_mpi_comm_self";
  static constexpr const char* kByte = "ompi_mpi_byte";
  static constexpr const char* kInt32 = "ompi_mpi_int32_t";
  static constexpr const char* kInt64 = "ompi_mpi_int64_t";
  static constexpr const char* kFloat = "ompi_mpi_float";
  static constexpr const char* kDouble = "ompi_mpi_double";
  /// In the order of `Combine`.
  static constexpr std::array kOps{"ompi_mpi_op_sum",  "ompi_mpi_op_min",  "ompi_mpi_op_max",
                                   "ompi_mpi_op_prod", "ompi_mpi_op_band", "ompi_mpi_op_bor",
                                   "ompi_mpi_op_bxor"};
  static constexpr const char* kErrorsReturn = "ompi_mpi_errors_return";
  static constexpr intptr_t kStatusIgnore = 0;
  static constexpr std::array kThreadLevels{0, 1, 2, 3};
};

/// MPICH, and Intel MPI, MVAPICH and Cray MPICH, which share its ABI.
struct MpichAbi {
  using Handle = int;
  static constexpr Handle kCommWorld = 0x44000000;
  static constexpr Handle kCommSelf = 0x44000001;
  static constexpr Handle kByte = 0x4c00010d;
  static constexpr Handle kInt32 = 0x4c000439;
  static constexpr Handle kInt64 = 0x4c00083a;
  static constexpr Handle kFloat = 0x4c00040a;
  static constexpr Handle kDouble = 0x4c00080b;
  static constexpr std::array kOps{0x58000003, 0x58000002, 0x58000001, 0x58000004,
                                   0x58000006, 0x58000008, 0x5800000a};
  static constexpr Handle kErrorsReturn = 0x54000001;
  static constexpr intptr_t kStatusIgnore = 1;
  static constexpr std::array kThreadLevels{0, 1, 2, 3};
};

/// The standard ABI of MPI 5, in any library's libmpi_abi. A predefined handle is a pointer with this value.
struct StandardAbi {
  using Handle = void*;
  static constexpr int kCommWorld = 0x101;
  static constexpr int kCommSelf = 0x102;
  static constexpr int kByte = 0x247;
  static constexpr int kInt32 = 0x250;
  static constexpr int kInt64 = 0x258;
  static constexpr int kFloat = 0x210;
  static constexpr int kDouble = 0x214;
  static constexpr std::array kOps{0x21, 0x22, 0x23, 0x24, 0x28, 0x29, 0x2a};
  static constexpr int kErrorsReturn = 0x143;
  static constexpr intptr_t kStatusIgnore = 0;
  static constexpr std::array kThreadLevels{0, 1024, 2048, 4096};
};

/// A thread level is named by its position in `kThreadLevels`.
inline constexpr int kThreadSerialized = 2;
inline constexpr int kThreadMultiple = 3;
/// Room for the version string and the error string of any of them.
inline constexpr int kLongestText = 8192;
/// Room for an MPI_Status of any of them. Only MPI reads it.
using Status = std::array<uint64_t, 4>;

/// Calls `X(name, parameters)` for each function, without its `MPI_` prefix. All return an int. `H` is the
/// type of every handle, and a status is opaque.
#define HVDCPP_MPI_FUNCTIONS(X)                                                  \
  X(Get_library_version, (char*, int*))                                          \
  X(Error_string, (int, char*, int*))                                            \
  X(Initialized, (int*))                                                         \
  X(Finalized, (int*))                                                           \
  X(Init_thread, (int*, char***, int, int*))                                     \
  X(Query_thread, (int*))                                                        \
  X(Finalize, ())                                                                \
  X(Comm_rank, (H, int*))                                                        \
  X(Comm_size, (H, int*))                                                        \
  X(Comm_idup, (H, H*, H*))                                                      \
  X(Comm_group, (H, H*))                                                         \
  X(Group_incl, (H, int, const int*, H*))                                        \
  X(Group_free, (H*))                                                            \
  X(Comm_create_group, (H, H, int, H*))                                          \
  X(Comm_free, (H*))                                                             \
  X(Comm_set_errhandler, (H, H))                                                 \
  X(Comm_create_keyval, (CopyAttribute<H>, DeleteAttribute<H>, int*, void*))     \
  X(Comm_set_attr, (H, int, void*))                                              \
  X(Isend, (const void*, int, H, int, int, H, H*))                               \
  X(Irecv, (void*, int, H, int, int, H, H*))                                     \
  X(Iallgather, (const void*, int, H, void*, int, H, H, H*))                     \
  X(Iallgatherv, (const void*, int, H, void*, const int*, const int*, H, H, H*)) \
  X(Iallreduce, (const void*, void*, int, H, H, H, H*))                          \
  X(Ireduce_scatter, (const void*, void*, const int*, H, H, H, H*))              \
  X(Ibcast, (void*, int, H, int, H, H*))                                         \
  X(Test, (H*, int*, void*))                                                     \
  X(Get_count, (const void*, H, int*))                                           \
  X(Cancel, (H*))                                                                \
  X(Request_free, (H*))

template <class H>
using CopyAttribute = int (*)(H, int, void*, void*, void*, int*);
template <class H>
using DeleteAttribute = int (*)(H, int, void*, void*);

}  // namespace hvd::ops::mpi
