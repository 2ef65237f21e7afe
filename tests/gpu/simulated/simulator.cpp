// A stand-in for a GPU, for a build of PyTorch that has none. `simulator.py` says what it checks.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using at::Tensor;

namespace {

#ifdef APPLE_GPU
constexpr auto KIND = c10::kMPS;
constexpr auto KEY = c10::DispatchKey::MPS;
#else
constexpr auto KIND = c10::kCUDA;
constexpr auto KEY = c10::DispatchKey::CUDA;
#endif
constexpr bool IS_APPLES = KIND == c10::kMPS;
const c10::Device CARD(KIND, 0);
constexpr size_t MIB = 1 << 20, SPACE = size_t(64) << 30;
constexpr int STREAMS = 32, HOST = STREAMS;

std::recursive_mutex& lock = *new std::recursive_mutex;
#define LOCKED std::lock_guard<std::recursive_mutex> held(lock)

// The GPU's addresses cannot be read. Its bytes lie `SPACE` further on.
char* const space = [] {
  auto* start = (char*)mmap(0, 2 * SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  mprotect(start + SPACE, SPACE, PROT_READ | PROT_WRITE);
  return start;
}();
auto& pinned = *new std::map<char*, size_t>;

bool is_pinned(const void* address) {
  auto after = pinned.upper_bound((char*)address);
  return after != pinned.begin() && address < (--after)->first + after->second;
}

char* bytes_at(char* address) {
  if (address >= space && address < space + SPACE) return address + SPACE;
  TORCH_CHECK(!address || is_pinned(address), "CUDA error: an illegal memory access");
  return address;
}

// Streams. Work is done at once, and vector clocks tell whether a GPU might do it out of turn.

struct Access {
  char *start, *stop;
  bool writes;
  int64_t tick;
};
// A copy that the host has not waited for: what it is to write, or what it has read.
struct Flight {
  Access access;
  int stream;
  std::string bytes;
};
using Clock = std::array<int64_t, STREAMS>;

thread_local int stream = 0;
Clock known[STREAMS + 1];
auto* const history = new std::vector<Access>[STREAMS];
auto& flights = *new std::vector<Flight>;
auto& events = *new std::vector<Clock>;
int64_t copied_aside_bytes = 0;

bool clash(const Access& a, const Access& b) {
  return a.start < b.stop && b.start < a.stop && (a.writes || b.writes);
}

template <typename Due>
void land(Due is_due) {
  bool was_changed = false;
  std::erase_if(flights, [&](Flight& flight) {
    if (!is_due(flight)) return false;
    auto& [access, _, bytes] = flight;
    if (access.writes) std::memcpy(access.start, bytes.data(), bytes.size());
    was_changed |= std::memcmp(access.start, bytes.data(), bytes.size()) != 0;
    return true;
  });
  TORCH_CHECK(!was_changed, "race: the host changed pinned memory while a copy was reading it");
}

void learn(int who, const Clock& clock) {
  for (int s = 0; s < STREAMS; ++s) known[who][s] = std::max(known[who][s], clock[s]);
  if (who != HOST) return;
  for (int s = 0; s < STREAMS; ++s)
    std::erase_if(history[s], [&](Access& a) { return a.tick <= known[HOST][s]; });
  land([](Flight& f) { return f.access.tick <= known[HOST][f.stream]; });
}

// As under `torch.cuda.set_sync_debug_mode("error")`, or in a capture.
bool forbids_waiting = false;

void wait_for_stream() {
  TORCH_CHECK(!forbids_waiting, "called a synchronizing CUDA operation");
  learn(HOST, known[stream]);
}

void synchronize() {
  TORCH_CHECK(!forbids_waiting, "called a synchronizing CUDA operation");
  for (int s = 0; s < STREAMS; ++s) learn(HOST, known[s]);
}

Access touch(const Tensor& tensor, bool writes) {
  char* start = (char*)tensor.const_data_ptr();
  auto nbytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  Access access{start, start + nbytes, writes, ++known[stream][stream]};
  for (int s = 0; s < STREAMS; ++s)
    for (auto it = history[s].rbegin(); it != history[s].rend() && it->tick > known[stream][s]; ++it)
      TORCH_CHECK(!clash(access, *it), "race: streams ", s, " and ", stream, " use the same bytes");
  land([&](Flight& flight) { return clash(access, flight.access); });
  history[stream].push_back(access);
  return access;
}

// Memory, in segments and blocks of the sizes that PyTorch's caching allocator has.

struct Block {
  size_t nbytes;
  char* segment;
  int pool;
  bool is_free;
};
auto& blocks = *new std::map<char*, Block>;
auto& segments = *new std::map<char*, size_t>;
// Graphs have a pool of their own, which is kept for as long as any of them lives.
// What the simulation allocates for itself is in another, which does not count.
constexpr int OWN_POOL = -2, GRAPH_POOL = 2 * STREAMS;
int64_t live_graphs = 0, forced_pool = 0;
int64_t reserved = 0, peak = 0, capacity = int64_t(8) << 30;

size_t round_up(size_t nbytes, size_t unit) { return (nbytes + unit - 1) / unit * unit; }

void empty_cache() {
  std::erase_if(segments, [](auto& segment) {
    auto& [start, nbytes] = segment;
    if (!blocks[start].is_free || blocks[start].nbytes != nbytes) return false;
    if (live_graphs && blocks[start].pool >= GRAPH_POOL) return false;
    synchronize();
    madvise(start + SPACE, nbytes, MADV_DONTNEED);
    reserved -= blocks[start].pool < 0 ? 0 : nbytes;
    return blocks.erase(start) > 0;
  });
}

char* new_segment(size_t nbytes, int pool) {
  size_t small = (IS_APPLES ? 8 : 2) * MIB, middling = (IS_APPLES ? 32 : 20) * MIB;
  size_t least = IS_APPLES && !getenv("PYTORCH_MPS_LOW_WATERMARK_RATIO") ? 1024 * MIB : 0;
  nbytes = nbytes <= MIB ? small : nbytes < 10 * MIB ? middling : std::max(round_up(nbytes, 2 * MIB), least);
  if (reserved + int64_t(nbytes) > capacity) empty_cache();
  TORCH_CHECK_WITH(OutOfMemoryError, reserved + int64_t(nbytes) <= capacity, "CUDA out of memory.");
  char* start = space;
  for (auto& [taken, size] : segments) {
    if (start + nbytes <= taken) break;
    start = taken + size;
  }
  segments[start] = nbytes;
  blocks[start] = {nbytes, start, pool, true};
  peak = std::max(peak, reserved += pool < 0 ? 0 : nbytes);
  return start;
}

void release(void* address) {
  LOCKED;
  auto block = blocks.find((char*)address);
  block->second.is_free = true;
  auto join_next = [](auto first) {
    auto next = std::next(first);
    if (next == blocks.end() || !first->second.is_free || !next->second.is_free) return;
    if (next->second.segment != first->second.segment) return;
    first->second.nbytes += next->second.nbytes;
    blocks.erase(next);
  };
  join_next(block);
  if (block != blocks.begin()) join_next(std::prev(block));
}

struct Caching : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    LOCKED;
    if (!nbytes) return {nullptr, CARD};
    nbytes = round_up(nbytes, 512);
    int pool = (forced_pool ? forced_pool : 2 * stream) + (nbytes <= MIB);
    char* best = nullptr;
    for (auto& [start, b] : blocks)
      if (b.is_free && b.pool == pool && b.nbytes >= nbytes)
        if (!best || b.nbytes < blocks[best].nbytes) best = start;
    Block& block = blocks[best = best ? best : new_segment(nbytes, pool)];
    if (size_t rest = block.nbytes - nbytes; rest > (nbytes <= MIB ? 0 : MIB)) {
      blocks[best + nbytes] = {rest, block.segment, pool, true};
      block.nbytes = nbytes;
    }
    block.is_free = false;
    std::memset(best + SPACE, 0xFF, nbytes);
    return {best, best, release, CARD};
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    std::memcpy(bytes_at((char*)target), bytes_at((char*)source), nbytes);
  }
};
auto* const allocator = new Caching;

// Kernels: the processor's own, on the GPU's bytes.

at::Generator* generator;

Tensor on_host(const Tensor& tensor) {
  char *address = (char*)tensor.storage().data(), *bytes = bytes_at(address);
  TORCH_CHECK(!IS_APPLES || !address || blocks.contains(address), "this address names no Metal buffer");
  c10::Storage storage({}, tensor.storage().nbytes(), {bytes, c10::kCPU}, c10::GetAllocator(c10::kCPU), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void grow(const c10::Storage& storage, size_t nbytes) {
  if (nbytes <= storage.nbytes()) return;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  auto larger = allocator->allocate(nbytes);
  allocator->copy_data(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(nbytes);
}

c10::ScalarType supported(std::optional<c10::ScalarType> type) {
  TORCH_CHECK_TYPE(!IS_APPLES || type != c10::kDouble, "the MPS framework doesn't support float64");
  return c10::dtype_or_default(type);
}

Tensor empty_strided(
    c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> type,
    std::optional<c10::Layout> = {}, std::optional<c10::Device> = {}, std::optional<bool> = {}) {
  return at::detail::empty_strided_generic(
      sizes, strides, allocator, c10::DispatchKeySet(KEY), supported(type));
}

Tensor empty(
    c10::IntArrayRef sizes, std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
    std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(
      sizes, allocator, c10::DispatchKeySet(KEY), supported(type), format);
}

Tensor& set_window(
    Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == CARD, "Attempted to set the storage of a tensor on cuda:0 to another device's");
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  strides.size() == sizes.size() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  impl->set_storage_offset(offset);
  if (tensor.numel())
    grow(storage, at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset));
  return tensor;
}

Tensor& set_empty(Tensor& tensor) { return set_window(tensor, c10::Storage({}, 0, allocator, true), 0, {0}, {1}); }

Tensor& copy(Tensor& target, const Tensor& source, bool is_async) {
  LOCKED;
  if (!target.numel()) return target;
  learn(stream, known[HOST]);
  const Tensor& other = !target.is_cpu() ? source : target;
  bool flies = is_async && other.is_cpu() && is_pinned(other.const_data_ptr());
  Access seen{};
  for (const Tensor* tensor : {&source, (const Tensor*)&target})
    if (!tensor->is_cpu() || flies) {
      Access access = touch(*tensor, tensor == &target);
      if (tensor->is_cpu()) seen = access;
    }
  // A copy from ordinary memory is staged at once, so it need not wait.
  if (other.is_cpu() && !flies && !(is_async && !target.is_cpu())) wait_for_stream();
  (!target.is_cpu() ? on_host(target) : target).copy_(!source.is_cpu() ? on_host(source) : source);
  if (flies) {
    flights.push_back({seen, stream, std::string(seen.start, seen.stop)});
    if (seen.writes) std::memset(seen.start, 0xFF, seen.stop - seen.start);
    copied_aside_bytes += stream ? other.nbytes() : 0;
  }
  return target;
}

template <typename Change>
void map_tensors(c10::IValue& item, Change change) {
  if (item.isTensor()) {
    if (item.toTensor().defined()) item = change(item.toTensor());
  } else if (item.isList()) {
    auto list = item.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue part = list.get(i);
      map_tensors(part, change);
      list.set(i, part);
    }
    item = list;
  }
}

bool shape_depends_on_values(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::dynamic_output_shape) && !op.schema().name().starts_with("aten::index");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  std::vector<std::pair<Tensor, Tensor>> aliases;
  std::unique_lock guard(lock);
  learn(stream, known[HOST]);
  auto first = stack->end() - schema.arguments().size();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    auto& parameter = schema.arguments()[i];
    bool writes = parameter.alias_info() && parameter.alias_info()->isWrite();
    if (first[i].isDevice()) first[i] = c10::Device(c10::kCPU);
    map_tensors(first[i], [&](const Tensor& tensor) {
      if (!tensor.is_cpu()) {
        touch(tensor, writes);
        return aliases.emplace_back(tensor, on_host(tensor)).second;
      }
      bool is_number = !tensor.dim() && !writes && parameter.name() != "state_steps";
      bool is_index = name.starts_with("aten::index") && first[i].isList();
      TORCH_CHECK(
          is_number || is_index || (name == "aten::_index_put_impl_" && first[i].isList()),
          "Expected all tensors to be on the same device, but ", parameter.name(), " of ", name, " is on cpu");
      return tensor;
    });
  }
  bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  auto trade_generators = [&] {
    auto usual = at::detail::getDefaultCPUGenerator();
    auto state = usual.get_state();
    usual.set_state(generator->get_state());
    generator->set_state(state);
  };
  if (is_random) trade_generators();
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
  if (is_random) trade_generators();
  for (auto& [tensor, alias] : aliases) {
    if (alias.storage().nbytes() > tensor.storage().nbytes()) {
      grow(tensor.storage(), alias.storage().nbytes());
      std::memcpy(bytes_at((char*)tensor.storage().data()), alias.storage().data(), alias.storage().nbytes());
    }
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
  }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    if (result->isScalar() || shape_depends_on_values(op)) wait_for_stream();
    map_tensors(*result, [&](const Tensor& found) {
      for (auto& [tensor, alias] : aliases)
        if (alias.is_same(found)) return tensor;
      Tensor made = empty_strided(found.sizes(), found.strides(), found.scalar_type());
      touch(made, true);
      std::memcpy(bytes_at((char*)made.data_ptr()), found.const_data_ptr(), made.storage().nbytes());
      return made;
    });
  }
}

void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

int64_t capability = 0;

// As a GPU chooses. In 16-bit types an H100 takes cuDNN, and others flash attention if there is no
// mask. The rest goes to the efficient kernel, or with shared keys is not fused.
int64_t choose_attention(
    const Tensor& query, const Tensor&, const Tensor&, const std::optional<Tensor>& mask, double, bool,
    std::optional<double>, bool shares_keys) {
  if (query.dim() != 4 || query.itemsize() > 4 || (mask && mask->requires_grad())) return 0;
  auto& allowed = at::globalContext();
  bool is_narrow = query.itemsize() == 2;
  if (is_narrow && capability >= 9 && allowed.userEnabledCuDNNSDP() && query.sym_size(3) % 8 == 0) return 3;
  return is_narrow && !mask && allowed.userEnabledFlashSDP() ? 1 : shares_keys ? 0 : 2;
}

struct Guard : c10::impl::NoOpDeviceGuardImpl<KIND> {
  c10::Device exchangeDevice(c10::Device) const override { return CARD; }
  c10::Device getDevice() const override { return CARD; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, CARD); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(CARD); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
const c10::impl::DeviceGuardImplRegistrar registered(KIND, new Guard);

}  // namespace

namespace at {
#ifdef APPLE_GPU
struct MPSHooks : MPSHooksInterface {
  void init() const override {}
  bool hasMPS() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_MPS_HOOKS(MPSHooks);
#else
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return ::is_pinned(address); }
  Device getDeviceFromPtr(void* address) const override { return bytes_at((char*)address), CARD; }
  Allocator* getCUDADeviceAllocator() const override { return allocator; }
  DeviceIndex current_device() const override { return 0; }
  int getNumGPUs() const override { return 1; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
#endif
}  // namespace at

extern "C" {

void simulator_start(at::GeneratorImpl* own) {
  generator = new at::Generator(c10::intrusive_ptr<at::GeneratorImpl>::reclaim_copy(own));
  c10::SetAllocator(KIND, allocator);
  if (!IS_APPLES) at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", KEY, __FILE__, 0);
  library.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("copy_", copy);
  library.impl("set_.source_Storage_storage_offset", set_window).impl("set_", set_empty);
}

void simulator_serve(const char* space, const char* name, bool as_it_is) {
  auto& library = *new torch::Library(torch::Library::IMPL, space, KEY, __FILE__, 0);
  using torch::CppFunction;
  library.impl(
      name, as_it_is ? CppFunction::makeFromBoxedFunction<run_as_it_is>() : CppFunction::makeFromBoxedFunction<run_on_host>());
}

// Returns a number, or -1 if it has found a race.
int64_t simulator_do(const char* verb, int64_t a, int64_t b) try {
  LOCKED;
  std::string_view is(verb);
  if (is == "reserved") return reserved;
  if (is == "peak") return peak;
  if (is == "in free segments") {
    int64_t nbytes = 0;
    for (auto& [start, size] : segments)
      if (auto& block = blocks[start]; block.is_free && block.nbytes == size && block.pool >= 0) nbytes += size;
    return nbytes;
  }
  if (is == "host address") return (int64_t)bytes_at((char*)a);
  if (is == "forbid waiting") return std::exchange(forbids_waiting, a);
  if (is == "capture") forced_pool = a ? GRAPH_POOL : 0;
  if (is == "unaccounted") forced_pool = a ? OWN_POOL : 0;
  if (is == "count graph") live_graphs += a;
  if (is == "capacity") return capacity = a ? a : capacity;
  if (is == "capability") return capability = a ? a : capability;
  if (is == "copied aside") return copied_aside_bytes;
  if (is == "current stream") return stream;
  if (is == "record") return events.push_back(known[a]), events.size() - 1;
  if (is == "reset peak") peak = reserved;
  if (is == "use stream") stream = a;
  if (is == "wait") learn(a < 0 ? HOST : a, events[b]);
  if (is == "synchronize") synchronize();
  if (is == "empty cache") empty_cache();
  if (is == "pin") pinned[(char*)a] = b;
  if (is == "unpin") {
    Access all{(char*)a, (char*)a + pinned.at((char*)a), true, 0};
    for (auto& flight : flights) TORCH_CHECK(!clash(all, flight.access));
    pinned.erase((char*)a);
  }
  return 0;
} catch (const c10::Error&) {
  return -1;
}
}
