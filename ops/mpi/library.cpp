#include "ops/mpi/library.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "ops/base/error.h"
#include "ops/base/file.h"
#include "ops/mpi/abi.h"
#include "ops/mpi/call_guard.h"

namespace hvd::ops::mpi {
namespace {

static_assert(std::endian::native == std::endian::little,
              "a narrow handle is kept in the low bytes of a wide one");

/// Open MPI makes a communicator by ordinary messages with this tag, so it must differ from every `Tag`.
constexpr int kSubsetTag = 100;

std::string path_of(void* library) {
  link_map* object = nullptr;
  return dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&object)) == 0 ? object->l_name : "the library";
}

void* symbol(void* library, const char* name) {
  if (void* address = dlsym(library, name)) return address;
  fail(ErrorCode::kSystem, path_of(library), " is no MPI library that hvdcpp can use, as it lacks ", name,
       ". Name the libmpi of Open MPI or MPICH in HVDCPP_MPI_LIBRARY.");
}

/// Sites set Cray MPICH's MPICH_GPU_SUPPORT_ENABLED for all jobs, and its MPI_Init then aborts a program that
/// lacks the GTL library. The runtime gives MPI only host memory, so this turns the variable off meanwhile.
class WithoutCrayGpuSupport {
 public:
  WithoutCrayGpuSupport() {
    if (read_file("/proc/self/maps").find("/libmpi_gtl_") == std::string::npos)
      value_ = environment(kVariable);
    if (!value_.empty()) setenv(kVariable, "0", /*replace=*/1);
  }
  WithoutCrayGpuSupport(const WithoutCrayGpuSupport&) = delete;
  WithoutCrayGpuSupport& operator=(const WithoutCrayGpuSupport&) = delete;

  ~WithoutCrayGpuSupport() {
    if (!value_.empty()) setenv(kVariable, value_.c_str(), /*replace=*/1);
  }

 private:
  static constexpr const char* kVariable = "MPICH_GPU_SUPPORT_ENABLED";
  std::string value_;
};

/// A library with an ABI of its own may have this function too, and then gives the version -1.
bool has_standard_abi(void* library) {
  const auto get_version = reinterpret_cast<int (*)(int*, int*)>(dlsym(library, "MPI_Abi_get_version"));
  int major = -1;
  int minor = -1;
  if (get_version == nullptr || get_version(&major, &minor) != 0 || major < 1) return false;
  if (major == 1) return true;
  fail(ErrorCode::kUnsupported, path_of(library), " has version ", major,
       " of the standard MPI ABI, and hvdcpp knows only version 1. Name the libmpi beside it in "
       "HVDCPP_MPI_LIBRARY.");
}

template <class Abi>
class BoundLibrary final : public Library {
  using H = typename Abi::Handle;

 public:
  explicit BoundLibrary(void* library)
      : library_(library),
        flavor_(dlsym(library, OpenMpiAbi::kCommWorld) != nullptr ? Flavor::kOpenMpi : Flavor::kMpich) {}

  Flavor flavor() const override { return flavor_; }

  std::string description() const override {
    std::array<char, kLongestText> text{};
    int length = 0;
    api_.Get_library_version(text.data(), &length);
    std::string version;
    for (const char letter : std::string_view(text.data(), std::strcspn(text.data(), ",\n"))) {
      const bool is_blank = letter == ' ' || letter == '\t';
      if (!is_blank || !version.ends_with(' ')) version += is_blank ? ' ' : letter;
    }
    return cat(version, " (", path_of(library_), ")");
  }

  bool is_initialized() override { return ask(api_.Initialized) != 0; }
  bool is_finalized() override { return ask(api_.Finalized) != 0; }

  void initialize(int thread_level) override {
    const WithoutCrayGpuSupport for_now;
    ask(api_.Init_thread, nullptr, nullptr, Abi::kThreadLevels.at(thread_level));
  }

  int thread_level() override {
    const auto level = std::ranges::lower_bound(Abi::kThreadLevels, ask(api_.Query_thread));
    return static_cast<int>(level - Abi::kThreadLevels.begin());
  }

  void finalize() override { check(api_.Finalize()); }

  void before_finalize(void (*callback)()) override {
    const CopyAttribute<H> never_copy = [](H, int, void*, void*, void*, int* copies) { return *copies = 0; };
    const DeleteAttribute<H> call = [](H, int, void* value, void*) {
      reinterpret_cast<void (*)()>(value)();
      return 0;
    };
    int key = 0;
    check(api_.Comm_create_keyval(never_copy, call, &key, nullptr));
    check(api_.Comm_set_attr(predefined(Abi::kCommSelf), key, reinterpret_cast<void*>(callback)));
  }

  Comm world() const override { return wrap<Comm>(predefined(Abi::kCommWorld)); }
  Comm self() const override { return wrap<Comm>(predefined(Abi::kCommSelf)); }
  int rank(Comm comm) override { return ask(api_.Comm_rank, unwrap(comm)); }
  int size(Comm comm) override { return ask(api_.Comm_size, unwrap(comm)); }

  Comm subset(Comm comm, std::span<const int> ranks) override {
    H all = make(api_.Comm_group, unwrap(comm));
    H some = make(api_.Group_incl, all, static_cast<int>(ranks.size()), ranks.data());
    const H result = make(api_.Comm_create_group, unwrap(comm), some, kSubsetTag);
    check(api_.Group_free(&some));
    check(api_.Group_free(&all));
    return wrap<Comm>(result);
  }

  Transfer duplicate(Comm comm, Comm& copy) override {
    copy = {};
    return wrap<Transfer>(make(api_.Comm_idup, unwrap(comm), reinterpret_cast<H*>(&copy)));
  }

  void return_errors(Comm comm) override {
    check(api_.Comm_set_errhandler(unwrap(comm), predefined(Abi::kErrorsReturn)));
  }

  void free(Comm comm) override {
    H handle = unwrap(comm);
    check(api_.Comm_free(&handle));
  }

  Transfer send(Comm comm, int peer, int tag, ConstBytes data) override {
    return wrap<Transfer>(make(api_.Isend, data.data(), count(data), byte_, peer, tag, unwrap(comm)));
  }

  Transfer receive(Comm comm, int peer, int tag, Bytes data) override {
    return wrap<Transfer>(make(api_.Irecv, data.data(), count(data), byte_, peer, tag, unwrap(comm)));
  }

  Transfer allgather(Comm comm, ConstBytes own, Bytes all) override {
    return wrap<Transfer>(
        make(api_.Iallgather, own.data(), count(own), byte_, all.data(), count(own), byte_, unwrap(comm)));
  }

  Transfer allgatherv(Comm comm, ConstBytes own, Bytes all, const int* sizes, const int* offsets) override {
    return wrap<Transfer>(make(api_.Iallgatherv, own.data(), count(own), byte_, all.data(), sizes, offsets,
                               byte_, unwrap(comm)));
  }

  Transfer broadcast(Comm comm, Bytes data, int root) override {
    return wrap<Transfer>(make(api_.Ibcast, data.data(), count(data), byte_, root, unwrap(comm)));
  }

  Transfer allreduce(Comm comm, ConstBytes in, Bytes out, DType dtype, Combine combine) override {
    const auto elements = static_cast<int>(in.size() / size_of(dtype));
    return wrap<Transfer>(
        make(api_.Iallreduce, in.data(), out.data(), elements, datatype(dtype), op(combine), unwrap(comm)));
  }

  Transfer reducescatter(Comm comm, ConstBytes in, Bytes out, const int* counts, DType dtype,
                         Combine combine) override {
    return wrap<Transfer>(make(api_.Ireduce_scatter, in.data(), out.data(), counts, datatype(dtype),
                               op(combine), unwrap(comm)));
  }

  bool test(Transfer transfer) override {
    H handle = unwrap(transfer);
    int done = 0;
    check(api_.Test(&handle, &done, std::bit_cast<void*>(Abi::kStatusIgnore)));
    return done != 0;
  }

  std::optional<size_t> test_receive(Transfer transfer) override {
    H handle = unwrap(transfer);
    int done = 0;
    Status status{};
    check(api_.Test(&handle, &done, &status));
    if (done == 0) return std::nullopt;
    return ask(api_.Get_count, &status, byte_);
  }

  void cancel(Transfer transfer) override {
    H handle = unwrap(transfer);
    api_.Cancel(&handle);
    api_.Request_free(&handle);
  }

 private:
  struct Api {
    void* library;
#define HVDCPP_BIND(name, parameters) Guarded<int parameters> name{symbol(library, "MPI_" #name)};  // NOLINT
    HVDCPP_MPI_FUNCTIONS(HVDCPP_BIND)
#undef HVDCPP_BIND
  };

  static int count(ConstBytes data) { return static_cast<int>(data.size()); }

  template <class Wide>
  static Wide wrap(H handle) {
    Wide wide{};
    std::memcpy(&wide, &handle, sizeof(handle));
    return wide;
  }

  template <class Wide>
  static H unwrap(Wide wide) {
    H handle{};
    std::memcpy(&handle, &wide, sizeof(handle));
    return handle;
  }

  static H predefined(int value) { return unwrap(static_cast<uintptr_t>(value)); }
  H predefined(const char* name) const {
    // An application that is linked to MPI holds the one true copy of such an object itself.
    void* address = dlsym(RTLD_DEFAULT, name);
    return address != nullptr ? address : symbol(library_, name);
  }

  H op(Combine combine) const { return predefined(Abi::kOps.at(static_cast<size_t>(combine))); }

  H datatype(DType dtype) const {
    switch (dtype) {
      case DType::kInt32: return predefined(Abi::kInt32);
      case DType::kInt64: return predefined(Abi::kInt64);
      case DType::kFloat32: return predefined(Abi::kFloat);
      case DType::kFloat64: return predefined(Abi::kDouble);
      default: return byte_;
    }
  }

  void check(int code) const {
    if (code == 0) return;
    if (code == kCrashed) fail(ErrorCode::kSystem, "MPI has crashed, as it may when a connection breaks.");
    std::array<char, kLongestText> text{};
    int length = 0;
    api_.Error_string(code, text.data(), &length);
    fail(ErrorCode::kSystem, "MPI failed: ", text.data());
  }

  /// Calls a function whose last parameter receives its result.
  template <class Result, class Function, class... Args>
  Result call(Function function, Args... args) const {
    Result result{};
    check(function(args..., &result));
    return result;
  }
  int ask(auto function, auto... args) const { return call<int>(function, args...); }
  H make(auto function, auto... args) const { return call<H>(function, args...); }

  void* library_;
  Flavor flavor_;
  Api api_{library_};
  H byte_ = predefined(Abi::kByte);
};

}  // namespace

std::unique_ptr<Library> Library::bind(void* handle) {
  // This comes first, because Open MPI's libmpi_abi also has the symbols of its own ABI.
  if (has_standard_abi(handle)) return std::make_unique<BoundLibrary<StandardAbi>>(handle);
  if (dlsym(handle, OpenMpiAbi::kCommWorld) != nullptr)
    return std::make_unique<BoundLibrary<OpenMpiAbi>>(handle);
  return std::make_unique<BoundLibrary<MpichAbi>>(handle);
}

}  // namespace hvd::ops::mpi
