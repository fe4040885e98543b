"""Do what llama-quantize does with no options, through llama-cpp-python."""

import ctypes
import sys

import llama_cpp

if __name__ == "__main__":
    source, target, kind = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    paths = source.encode(), target.encode()
    sys.exit(llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)))
