// A GPU's threads as fibers, and its instructions by the layouts of the PTX manual.
//
// Each warp runs as far ahead as barriers allow, and an asynchronous copy spoils its destination
// until it is waited for, so a missing barrier gives a wrong answer.
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "simt.h"

Index threadIdx, blockIdx;
uchar* shared_memory;

namespace {

// Work that runs in the background, in groups that are awaited in order.
struct Queue {
  using Group = std::vector<std::function<void()>>;
  Group open;
  std::deque<Group> groups;
  void commit() { groups.push_back(std::move(open)), open.clear(); }
  void await(size_t in_flight) {
    for (; groups.size() > in_flight; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};
enum State { ready, at_warp, at_block, done };
struct Thread {
  ucontext_t context;
  State state;
  Queue copies, products;
  bool has_unpublished, has_begun;
  const void* offered[2];
  std::map<const void*, int> visits;
};
std::vector<Thread> threads;
int self, shared_bytes;
bool backwards;
ucontext_t scheduler;
std::function<void()> kernel;

void require(bool condition) { if (!condition) abort(); }

void pause_at(State state) {
  threads[self].state = state;
  swapcontext(&threads[self].context, &scheduler);
}

// Runs `use` while every lane's two pointers are on offer.
template <class Use> void exchange(const void* first, const void* second, Use use) {
  threads[self].offered[0] = first, threads[self].offered[1] = second;
  pause_at(at_warp);
  use(&threads[self / 32 * 32], self % 32);
  pause_at(at_warp);
}

bool is_integer(Type type) { return type == int8 || type == uint8; }

float element(Type type, const void* p, int i) {
  if (type == int8) return ((int8_t*)p)[i];
  if (type == uint8) return ((uint8_t*)p)[i];
  return type == float16 ? float(((half*)p)[i]) : float(((nv_bfloat16*)p)[i]);
}

void accumulate(Type type, bool saturate, void* sums, int i, double term) {
  if (!is_integer(type)) return void(((float*)sums)[i] += term);
  int64_t total = ((int*)sums)[i] + int64_t(term);
  ((int*)sums)[i] = saturate ? std::clamp<int64_t>(total, INT32_MIN, INT32_MAX) : total;
}

// An element of the tile that a `wgmma` descriptor describes.
float described(Type type, uint64_t descriptor, bool transposed, int own, int k) {
  int size = is_integer(type) ? 1 : 2, width = 256 >> (descriptor >> 62);
  int start = (descriptor & 0x3fff) << 4, panel = (descriptor >> 16 & 0x3fff) << 4;
  int eight_rows = (descriptor >> 32 & 0x3fff) << 4;
  int row = transposed ? k : own, column = (transposed ? own : k) * size;
  int address = start + row / 8 * eight_rows + row % 8 * width;
  address += column / width * panel + column % width;
  address ^= (address >> 7) % (width / 16) << 4;
  require(address < shared_bytes);
  return element(type, shared_memory + address, 0);
}

// What the lanes of one warp asked of memory with one instruction.
struct Request { int buffer, is_store, size; std::map<int, uintptr_t> addresses; };
std::map<std::tuple<int, const void*, int>, Request> requests;
std::vector<std::pair<uintptr_t, uintptr_t>> watched;  // the buffers of a kernel that is counted
void (*report)(int buffer, int is_store, int size, int conflicts, int sectors, int bytes);

void record(const void* site, const void* pointer, int size, bool is_store) {
  uintptr_t address = uintptr_t(pointer);
  int buffer = address - uintptr_t(shared_memory) < size_t(shared_bytes) ? -1 : -2;
  for (size_t i = 0; i < watched.size(); ++i)
    if (watched[i].first <= address && address < watched[i].second) buffer = i;
  if (!report || buffer == -2) return;
  site = (const char*)site + is_store;
  Request& request = requests[{self / 32, site, threads[self].visits[site]++}];
  request.buffer = buffer, request.is_store = is_store, request.size = size;
  request.addresses[self % 32] = address;
}

// Shared memory serves 128 bytes at once: a warp of words, or half of one in 8-byte accesses.
void report_requests() {
  for (auto& [key, request] : requests) {
    std::map<std::pair<int, int>, std::set<uintptr_t>> words;  // by phase and bank
    std::map<int, size_t> cycles;
    std::set<uintptr_t> sectors, starts;
    for (auto [lane, address] : request.addresses) {
      int phase = lane * std::max(request.size, 4) / 128;
      for (uintptr_t word = address / 4; word * 4 < address + request.size; ++word) {
        auto& bank = words[{phase, word % 32}];
        bank.insert(word), cycles[phase] = std::max(cycles[phase], bank.size());
      }
      sectors.insert(address / 32), starts.insert(address);
    }
    int conflicts = 0;
    for (auto [phase, count] : cycles) conflicts += count - 1;
    report(request.buffer, request.is_store, request.size, conflicts, sectors.size(),
           starts.size() * request.size);
  }
  requests.clear();
  for (Thread& thread : threads) thread.visits.clear();
}

void run_warp(int first, int last, int width, int height) {
  for (bool again = true; again;) {
    again = false;
    for (self = first; self < last; ++self) {
      if (threads[self].state > at_warp) continue;
      threadIdx = {self % width, self / width % height, self / width / height};
      swapcontext(&scheduler, &threads[self].context);
      again |= threads[self].state == at_warp;
    }
  }
}

}  // namespace

void __syncthreads() { pause_at(at_block); }

void shuffle(const void* value, void* result, int size, int lane, bool is_relative) {
  memset(result, 0x7f, size);  // What a lane outside the block gives is undefined.
  exchange(value, 0, [&](Thread* warp, int own) {
    int source = !is_relative ? lane % 32 : own + lane < 32 ? own + lane : own;
    if (size_t(self - own + source) < threads.size()) memcpy(result, warp[source].offered[0], size);
  });
}

void copy_async(int size, void* to, const void* from, int inside) {
  require(uintptr_t(to) % size == 0 && (!inside || uintptr_t(from) % size == 0));
  record(__builtin_return_address(0), to, size, true);
  if (inside) record(__builtin_return_address(0), from, size, false);
  else ++threads[self].visits[__builtin_return_address(0)];
  memset(to, 0x7f, size);
  threads[self].copies.open.push_back([=] {
    inside ? memcpy(to, from, size) : memset(to, 0, size);
    threads[self].has_unpublished = true;
  });
}
void commit_copies() { threads[self].copies.commit(); }
void await_copies(int in_flight) { threads[self].copies.await(in_flight); }
void publish_copies() { threads[self].has_unpublished = false; }

void dp4a(Type left, Type right, void* c, void* a, void* b) {
  for (int k = 0; k < 4; ++k) *(uint*)c += int(element(left, a, k) * element(right, b, k));
}

void load_matrices(bool transposed, void* fragment, void* row) {
  require(uintptr_t(row) % 16 == 0);
  record(__builtin_return_address(0), row, 16, false);
  exchange(row, 0, [&](Thread* warp, int lane) {
    for (int word = 0; word < 8; ++word) {
      int row = lane / 4, column = lane % 4 * 2 + word % 2;
      if (transposed) std::swap(row, column);
      ((uint16_t*)fragment)[word] = ((uint16_t*)warp[word / 2 * 8 + row].offered[0])[column];
    }
  });
}

void warp_product(Type left, Type right, bool saturate, void* c, void* a, void* b) {
  int each = is_integer(left) ? 4 : 2;  // elements in a register
  exchange(a, b, [&](Thread* warp, int lane) {
    for (int e = 0; e < 8; ++e) {
      int half = e / 4, row = lane / 4 + e % 4 / 2 * 8, column = lane % 4 * 2 + e % 2;
      double term = 0;
      for (int k = 0; k < 8 * each; ++k) {
        int holder = k / each % 4, upper = k / each / 4;
        const void *x = warp[row % 8 * 4 + holder].offered[0], *y = warp[column * 4 + holder].offered[1];
        term += element(left, x, (row / 8 + 2 * upper) * each + k % each) *
                element(right, y, (2 * half + upper) * each + k % each);
      }
      accumulate(left, saturate, c, e, term);
    }
  });
}

void begin_products() { threads[self].has_begun = true; }

// It reads its operands as early as it may in one run, and as late as it may in the other.
void warpgroup_product(Type left, Type right, bool saturate, int columns, bool a_transposed,
                       bool b_transposed, void* c, uint64_t a, uint64_t b) {
  require(threads[self].has_begun && !threads[self].has_unpublished);
  int lane = self % 128;
  auto multiply = [=] {
    for (int e = 0; e < columns / 2; ++e) {
      int row = lane / 32 * 16 + e / 2 % 2 * 8 + lane % 32 / 4;
      int column = e / 4 * 8 + lane % 4 * 2 + e % 2;
      double term = 0;
      for (int k = 0; k < (is_integer(left) ? 32 : 16); ++k)
        term += described(left, a, a_transposed, row, k) * described(right, b, b_transposed, column, k);
      accumulate(left, saturate, c, e, term);
    }
  };
  backwards ? threads[self].products.open.push_back(multiply) : multiply();
}
void commit_products() { threads[self].products.commit(); }
void await_products(int in_flight) { threads[self].products.await(in_flight); }

// sizes: first block, last block + 1, threads along x, y and z, shared bytes, backwards.
void launch(void (*function)(void**), void** arguments, const int* sizes) {
  constexpr int stack_bytes = 1 << 18, guard_bytes = 64;
  int width = sizes[2], height = sizes[3], count = width * height * sizes[4], warps = (count + 31) / 32;
  shared_bytes = sizes[5], backwards = sizes[6];
  kernel = [=] { function(arguments); };
  char* stacks = (char*)malloc(size_t(count) * stack_bytes);
  shared_memory = (uchar*)aligned_alloc(1024, (shared_bytes + 2047) / 1024 * 1024);
  for (blockIdx.x = sizes[0]; blockIdx.x < sizes[1]; ++blockIdx.x) {
    memset(shared_memory, 0x7f, shared_bytes + guard_bytes);
    threads.assign(count, {});
    for (int i = 0; i < count; ++i) {
      getcontext(&threads[i].context);
      threads[i].context.uc_stack = {stacks + size_t(i) * stack_bytes, 0, stack_bytes};
      makecontext(&threads[i].context, [] { kernel(), pause_at(done); }, 0);
    }
    while (threads[0].state != done) {
      for (Thread& thread : threads) thread.state = ready;
      for (int w = 0; w < warps; ++w) {
        int first = 32 * (backwards ? warps - 1 - w : w);
        run_warp(first, std::min(first + 32, count), width, height);
      }
      // Every thread of a block must reach the same barriers.
      for (Thread& thread : threads) require(thread.state == threads[0].state);
      if (report) report_requests();
    }
    for (int i = 0; i < guard_bytes; ++i) require(shared_memory[shared_bytes + i] == 0x7f);
  }
  free(stacks), free(shared_memory);
}

extern "C" {

// From now on, tell `reporter` of each request to shared memory or to these (start, end) ranges.
void watch(decltype(report) reporter, const uintptr_t* ranges, int count) {
  report = reporter, watched.clear();
  for (int i = 0; i < count; ++i) watched.push_back({ranges[2 * i], ranges[2 * i + 1]});
}

// With -fsanitize=thread, the compiler calls these at each of a kernel's loads and stores.
#define HOOKS(verb, is_store)                                                                    \
  void __tsan_##verb##_range(void* p, size_t n) { record(__builtin_return_address(0), p, n, is_store); } \
  HOOK(verb, 1, is_store) HOOK(verb, 2, is_store) HOOK(verb, 4, is_store)                        \
  HOOK(verb, 8, is_store) HOOK(verb, 16, is_store)
#define HOOK(verb, n, is_store) \
  void __tsan_##verb##n(void* p) { record(__builtin_return_address(0), p, n, is_store); }
HOOKS(read, false) HOOKS(write, true)
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
