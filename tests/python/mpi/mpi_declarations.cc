// Compiles, and exits with 0, only if ops/mpi/abi.h agrees with this mpi.h.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and member names.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX

#include <dlfcn.h>
#include <mpi.h>

#include <bit>
#include <cassert>
#include <type_traits>

#include "ops/mpi/abi.h"

namespace hvd::ops::mpi {

#if defined(MPI_ABI)
using Abi = StandardAbi;
#elif defined(OPEN_MPI)
using Abi = OpenMpiAbi;
#else
using Abi = MpichAbi;
#endif
using H = Abi::Handle;

template <class T, class... Choices>
constexpr bool kIsOneOf = (std::is_same_v<T, Choices> || ...);

template <class T>
constexpr bool kIsHandle =
    kIsOneOf<T, MPI_Comm, MPI_Group, MPI_Datatype, MPI_Op, MPI_Request, MPI_Errhandler> &&
    sizeof(T) == sizeof(H) && std::is_pointer_v<T> == std::is_pointer_v<H>;

/// A type of mpi.h as abi.h spells it, with one type for all handles and none for a status.
template <class T>
struct Erase : std::type_identity<T> {};
template <class T>
using Erased = typename Erase<T>::type;
template <class T>
struct Erase<T*> : std::type_identity<Erased<T>*> {};
template <class T>
requires kIsHandle<T*>
struct Erase<T*> : std::type_identity<H> {
};
template <>
struct Erase<MPI_Status> : std::type_identity<void> {};
template <>
struct Erase<const MPI_Status> : std::type_identity<const void> {};
template <class Result, class... Parameters>
struct Erase<Result(Parameters...)> : std::type_identity<Result(Erased<Parameters>...)> {};

#define CHECK_SIGNATURE(name, parameters) \
  static_assert(std::is_same_v<Erased<decltype(MPI_##name)>, int parameters>, "MPI_" #name);
HVDCPP_MPI_FUNCTIONS(CHECK_SIGNATURE)

static_assert(MPI_SUCCESS == 0);
static_assert(sizeof(Status) >= sizeof(MPI_Status) && alignof(Status) >= alignof(MPI_Status));
static_assert(Abi::kThreadLevels[kThreadSerialized] == MPI_THREAD_SERIALIZED);
static_assert(Abi::kThreadLevels[kThreadMultiple] == MPI_THREAD_MULTIPLE);
static_assert(kLongestText >= MPI_MAX_LIBRARY_VERSION_STRING && kLongestText >= MPI_MAX_ERROR_STRING);

template <class Handle = H>
Handle predefined(int value) {
  return std::bit_cast<Handle>(
      static_cast<std::conditional_t<std::is_pointer_v<Handle>, intptr_t, int>>(value));
}
void* predefined(const char* symbol) { return dlsym(RTLD_DEFAULT, symbol); }

}  // namespace hvd::ops::mpi

int main() {
  using namespace hvd::ops::mpi;
  assert(predefined(Abi::kCommWorld) == MPI_COMM_WORLD);
  assert(predefined(Abi::kCommSelf) == MPI_COMM_SELF);
  assert(predefined(Abi::kByte) == MPI_BYTE);
  assert(predefined(Abi::kInt32) == MPI_INT32_T);
  assert(predefined(Abi::kInt64) == MPI_INT64_T);
  assert(predefined(Abi::kFloat) == MPI_FLOAT);
  assert(predefined(Abi::kDouble) == MPI_DOUBLE);
  const std::array ops{MPI_SUM, MPI_MIN, MPI_MAX, MPI_PROD, MPI_BAND, MPI_BOR, MPI_BXOR};
  for (size_t i = 0; i < ops.size(); ++i) assert(predefined(Abi::kOps.at(i)) == ops[i]);
  assert(predefined(Abi::kErrorsReturn) == MPI_ERRORS_RETURN);
  assert(Abi::kStatusIgnore == reinterpret_cast<intptr_t>(MPI_STATUS_IGNORE));
}
// NOLINTEND(bugprone-macro-parentheses)
