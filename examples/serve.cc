// Runs a library from `schedlib compile` on TVM's runtime alone. docs/deploying.md builds it.
//
//     serve MODEL.so ID...
//
// The model takes one int64 tensor of [1, length], and gives one of float32.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <iostream>
#include <new>
#include <string>

using tvm::ffi::Module;
using tvm::ffi::Tensor;

// The kernels need each input to start on a multiple of 64 bytes.
struct Aligned {
  static constexpr std::align_val_t kBytes{64};
  void AllocData(DLTensor* t) { t->data = operator new(tvm::ffi::GetDataSize(*t), kBytes); }
  void FreeData(DLTensor* t) { operator delete(t->data, kBytes); }
};

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: serve MODEL.so ID...\n";
    return 2;
  }
  try {
    const DLDevice cpu{kDLCPU, 0};
    const int pooled_allocator = 2;
    Module library = Module::LoadFromFile(argv[1]);

    // One virtual machine serves one call at a time. Make one for each thread.
    Module vm = library->GetFunction("vm_load_executable").value()().cast<Module>();
    vm->GetFunction("vm_initialization").value()(int{cpu.device_type}, 0, pooled_allocator);

    const tvm::ffi::Shape shape{1, argc - 2};
    Tensor ids = Tensor::FromNDAlloc(Aligned(), shape, DLDataType{kDLInt, 64, 1}, cpu);
    for (int i = 2; i < argc; ++i) {
      static_cast<int64_t*>(ids.data_ptr())[i - 2] = std::stoll(argv[i]);
    }

    Tensor result = vm->GetFunction("main").value()(ids).cast<Tensor>();
    for (int64_t i = 0; i < result.numel(); ++i) {
      std::cout << static_cast<const float*>(result.data_ptr())[i] << "\n";
    }
  } catch (const std::exception& error) {  // such as an id that is out of range
    std::cerr << error.what() << "\n";
    return 1;
  }
}
