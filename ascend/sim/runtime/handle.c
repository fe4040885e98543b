// The table of live handles.
#include "runtime.h"

// A handle's bits, from the top: kind (8), generation (30), slot (22), zero (4). It is no valid address.
enum { SLOT_SHIFT = 4, GENERATION_SHIFT = 26, KIND_SHIFT = 56, SLOT_MASK = (1 << 22) - 1 };

typedef struct {
    uintptr_t handle; // 0 while free
    void *object;
    uint32_t generation;
    size_t next_free; // a slot plus one, or 0
} Slot;

static Slot *slots;
static size_t count, capacity, first_free;

void *sim_handle_new(SimKind kind, void *object) {
    if (!first_free) {
        slots = grow(slots, count, &capacity, sizeof *slots);
        slots[count] = (Slot){0};
        first_free = ++count;
    }
    size_t index = first_free - 1;
    if (index > SLOT_MASK)
        abort(); // four million live handles: a leak in a loop
    Slot *slot = &slots[index];
    first_free = slot->next_free;
    slot->generation = (slot->generation + 1) % (1u << (KIND_SHIFT - GENERATION_SHIFT));
    slot->handle =
        (uintptr_t)kind << KIND_SHIFT | (uintptr_t)slot->generation << GENERATION_SHIFT | index << SLOT_SHIFT;
    slot->object = object;
    return (void *)slot->handle;
}

static size_t index_of(const void *handle) { return (uintptr_t)handle >> SLOT_SHIFT & SLOT_MASK; }

bool sim_handle_live(const void *handle) {
    return handle && index_of(handle) < count && slots[index_of(handle)].handle == (uintptr_t)handle;
}

void *sim_handle_get(SimKind kind, const void *handle) {
    bool found = (uintptr_t)handle >> KIND_SHIFT == kind && sim_handle_live(handle);
    return found ? slots[index_of(handle)].object : NULL;
}

void *sim_handle_take(const void *handle) {
    Slot *slot = &slots[index_of(handle)];
    void *object = slot->object;
    *slot = (Slot){.generation = slot->generation, .next_free = first_free};
    first_free = index_of(handle) + 1;
    return object;
}

void *handle_next(SimKind kind, size_t *cursor) {
    while (*cursor < count) {
        uintptr_t handle = slots[(*cursor)++].handle;
        if (handle >> KIND_SHIFT == kind)
            return (void *)handle;
    }
    return NULL;
}

void *object_next(SimKind kind, size_t *cursor) { return sim_handle_get(kind, handle_next(kind, cursor)); }
