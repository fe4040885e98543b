# Builds the stand-in for the CANN libraries; see docs/cann-sim.md.
#
#   make OUT=/abs/dir [LAYOUT=legacy] [CC=...]   writes OUT/lib64
#   make test                                    runs the C tests under the sanitizers

LAYOUT ?= split
CFLAGS ?= -O3

LIB     := $(OUT)/lib64
HEADERS := $(wildcard */*.h) exports.map Makefile
COMPILE  = $(CC) -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -Iinclude -pthread $(CFLAGS)
# nodelete: the runtime keeps pointers into the other libraries, so none may be unloaded.
# lazy: libopapi_transformer.so calls libopapi_math.so without a link to it, as in early CANN 8.5.
LINK     = mkdir -p $(LIB) && $(COMPILE) -ffp-contract=fast -fno-trapping-math -fPIC -shared -o $@ \
           $(filter %.c %.so,$^) -lm $(LDFLAGS) \
           -Wl,-soname,$(@F),-rpath,'$$ORIGIN',--version-script,exports.map,-z,nodelete,-z,lazy,-Bsymbolic,--enable-new-dtags

ifeq ($(LAYOUT),split)
RUNTIME   := $(LIB)/libacl_rt.so
OPERATORS := $(LIB)/libopapi_math.so $(LIB)/libopapi_nn.so $(LIB)/libopapi_transformer.so
else ifeq ($(LAYOUT),legacy)
RUNTIME   := $(LIB)/libascendcl.so
OPERATORS := $(LIB)/libopapi.so
else
$(error LAYOUT is "$(LAYOUT)"; use split or legacy)
endif
BASE := $(LIB)/libnnopbase.so $(RUNTIME)

ifeq ($(OUT)$(filter test,$(MAKECMDGOALS)),)
$(error name the output folder: make OUT=/abs/dir)
endif

.PHONY: all test
.DELETE_ON_ERROR:

all: $(OPERATORS) $(LIB)/libhccl.so

$(RUNTIME): $(wildcard runtime/*.c) $(HEADERS)
	$(LINK)

$(LIB)/libnnopbase.so: $(wildcard nnopbase/*.c) $(RUNTIME)
	$(LINK)

$(LIB)/libopapi_math.so: $(wildcard math/*.c) $(BASE)
	$(LINK)

$(LIB)/libopapi_nn.so: $(wildcard nn/*.c) $(BASE)
	$(LINK)

$(LIB)/libopapi_transformer.so: $(wildcard transformer/*.c) $(BASE)
	$(LINK)

$(LIB)/libopapi.so: $(wildcard math/*.c nn/*.c transformer/*.c) $(BASE)
	$(LINK)

$(LIB)/libhccl.so: $(wildcard hccl/*.c) $(BASE)
	$(LINK)

$(OUT)/driver: $(wildcard test/*.c) $(OPERATORS) $(LIB)/libhccl.so $(BASE)
	$(COMPILE) -o $@ $^ -lm $(LDFLAGS) -Wl,-rpath,'$$ORIGIN/lib64'

test:
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	$(MAKE) -s -j2 OUT="$$out" CFLAGS='-g -fsanitize=address,undefined -fno-sanitize-recover=all' "$$out/driver" && \
	"$$out/driver"
