// Runs a library from `schedlib compile` on TVM's runtime alone. docs/deploying.md builds it.
//
//     serve MODEL.so ID...
//
// The model takes one int64 tensor of [1, length], and gives one of float32.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>
#include <tvm/runtime/tensor.h>

#include <iostream>
#include <string>

using tvm::ffi::Module;
using tvm::runtime::Tensor;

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

    // Tensor::Empty gives the 64-byte alignment that the kernels need.
    Tensor ids = Tensor::Empty({1, argc - 2}, DLDataType{kDLInt, 64, 1}, cpu);
    for (int i = 2; i < argc; ++i) static_cast<int64_t*>(ids->data)[i - 2] = std::stoll(argv[i]);

    Tensor result = vm->GetFunction("main").value()(ids).cast<Tensor>();
    for (int64_t i = 0; i < result.numel(); ++i) {
      std::cout << static_cast<const float*>(result->data)[i] << "\n";
    }
  } catch (const std::exception& error) {  // such as an id that is out of range
    std::cerr << error.what() << "\n";
    return 1;
  }
}
