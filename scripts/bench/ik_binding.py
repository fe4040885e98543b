"""Make a Python module of the calls in ik_llama.cpp that llama_driver.py needs."""

import sys
from pathlib import Path

from cffi import FFI

# The compiler lays out the structs from the peer's own header.
DECLARATIONS = """
struct llama_model_params {
    bool use_mmap, repack_tensors, merge_qkv, merge_up_gate_exps; ...;
};
struct llama_context_params {
    uint32_t n_ctx, n_batch, n_ubatch, n_seq_max, n_threads, n_threads_batch;
    bool flash_attn; ...;
};
struct llama_batch {
    int32_t n_tokens, *token, *pos, *n_seq_id, **seq_id; int8_t *logits; ...;
};
void llama_backend_init(void);
const char *llama_print_system_info(void);
struct llama_model_params llama_model_default_params(void);
struct llama_context_params llama_context_default_params(void);
void *llama_model_load_from_file(const char *, struct llama_model_params);
void *llama_init_from_model(void *, struct llama_context_params);
int32_t llama_n_vocab(void *);
void llama_kv_cache_clear(void *);
struct llama_batch llama_batch_init(int32_t, int32_t, int32_t);
int32_t llama_decode(void *, struct llama_batch);
float *llama_get_logits(void *);
"""

if __name__ == "__main__":
    source, target = (Path(name).resolve() for name in sys.argv[1:])
    libraries = [str(source / "build" / "src")]
    ffi = FFI()
    ffi.cdef(DECLARATIONS)
    ffi.set_source(
        "ik_llama",
        '#include "llama.h"',
        include_dirs=[str(source / "include"), str(source / "ggml" / "include")],
        libraries=["llama"],
        library_dirs=libraries,
        runtime_library_dirs=libraries,
    )
    ffi.compile(str(target))
