/* The exported interface, over the contract in runtime/abi.py: `runtime.Executable`, in C.
 *
 * The user chooses the public prefix, so no name in here may end as a public one does. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "machine.h"

/* A piece of a failure's message is text, or else a word of the context's details. */
struct piece {
    const char *text;
    int detail;
};

/* Written by description.py. It includes the public header, and defines the constants. */
#include "description.h"

__asm__(".pushsection .tk_weights, \"a\"\n"
        ".balign 4096\n"
        "tk_weights:\n"
        ".incbin \"weights.bin\"\n"
        ".zero 64\n"
        ".popsection");
extern const char tk_weights[] __attribute__((visibility("hidden")));

void *tk_pool_create(int64_t threads);
/* Null for a package of format 1. */
__attribute__((weak, visibility("hidden"))) void tk_pool_start(void *pool);
void tk_pool_destroy(void *pool);
int64_t tk_run(int64_t *context, int64_t *frame);

struct slot {
    char *memory;
    int64_t capacity;
};

struct PUBLIC(model) {
    /* Slots past those of the generated code hold the outputs that it leaves to its caller. */
    struct {
        int64_t words[CONTEXT_SLOTS];
        struct slot slots[SLOT_COUNT + 1];
    } context;
    int64_t frame[FRAME_WORDS + 1];
    int64_t sizes[SIZE_COUNT + 1];
    /* Outputs of the last run that this one reads, and so must not write over. */
    char *borrowed[OUTPUT_COUNT + 1];
    int has_run;
    /* The process whose first run found its thread pinned, or 0. A child starts its own workers. */
    pid_t pinned_in;
};

typedef struct PUBLIC(model) instance;

static _Thread_local char message[2048];

__attribute__((format(printf, 1, 2))) static void append(const char *format, ...) {
    size_t used = strlen(message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - used, format, arguments);
    va_end(arguments);
}

#define FAIL(status, ...) (message[0] = 0, append(__VA_ARGS__), status)

static void append_shape(size_t rank, const int64_t *shape, const char *const *names) {
    append("[");
    for (size_t axis = 0; axis < rank; axis++) {
        if (axis) append(", ");
        if (names && names[axis]) append("%s", names[axis]);
        else append("%" PRId64, shape[axis]);
    }
    append("]");
}

static tkm_status wrong_shape(const tkm_info *info, const tkm_tensor *given, size_t axis) {
    tkm_status status = FAIL(TKM_BAD_INPUT, "Input '%s' has shape ", info->name);
    append_shape(given->rank, given->shape, NULL);
    append(", but the model expects ");
    append_shape(info->rank, info->shape, info->size_names);
    if (axis >= info->rank || !info->size_names[axis]) append(".");
    return status;
}

/* -1 if a size is negative, or if the sizes other than 0 would not fit in any memory. */
static int64_t bytes_of(const tkm_info *info, const int64_t *shape) {
    int64_t bytes = (int64_t)info->element_bytes, is_empty = 0;
    for (size_t axis = 0; axis < info->rank; axis++) {
        if (shape[axis] < 0 || shape[axis] > MOST_BYTES / bytes) return -1;
        if (shape[axis]) bytes *= shape[axis];
        else is_empty = 1;
    }
    return is_empty ? 0 : bytes;
}

/* Checks an input, binds the sizes that it is the first to fix, and writes its frame words. */
static tkm_status bind_input(instance *self, size_t n, const tkm_tensor *given, int64_t *words) {
    static _Alignas(ALIGNMENT) const char nothing[ALIGNMENT];
    const tkm_info *info = &INPUTS[n];
    if (!given->dtype || (given->rank && !given->shape))
        return FAIL(TKM_BAD_ARGUMENT, "Input '%s' has NULL for its dtype or shape.", info->name);
    if (strcmp(given->dtype, info->dtype))
        return FAIL(TKM_BAD_INPUT, "Input '%s' has type %s, but the model expects %s.", info->name,
                    given->dtype, info->dtype);
    if (given->rank != info->rank) return wrong_shape(info, given, info->rank);
    int64_t bytes = bytes_of(info, given->shape);
    if (bytes < 0) {
        tkm_status status = FAIL(TKM_BAD_INPUT, "Input '%s' has the impossible shape ", info->name);
        append_shape(given->rank, given->shape, NULL);
        append(".");
        return status;
    }

    for (size_t axis = 0; axis < info->rank; axis++) {
        int64_t size = words[1 + axis] = given->shape[axis];
        int open = SIZE_OF_WORD[words + 1 + axis - self->frame];
        if (open >= 0 && self->sizes[open] < 0) self->sizes[open] = size;
        if (size == (open < 0 ? info->shape[axis] : self->sizes[open])) continue;
        tkm_status status = wrong_shape(info, given, axis);
        if (open >= 0)
            append(", where %s is %" PRId64 " in input '%s'.", info->size_names[axis],
                   self->sizes[open], INPUTS[FIRST_INPUT_OF_SIZE[open]].name);
        return status;
    }

    if (bytes && !given->data)
        return FAIL(TKM_BAD_ARGUMENT, "Input '%s' has NULL for its data.", info->name);
    if (bytes && (uintptr_t)given->data % info->element_bytes)
        return FAIL(TKM_BAD_ARGUMENT, "The data of input '%s' is not aligned to %zu bytes.",
                    info->name, info->element_bytes);
    words[0] = (int64_t)(bytes ? given->data : nothing);
    return TKM_OK;
}

/* Empties the output's slot if an input lies in it. The caller frees what is returned. */
static char *set_aside_if_read(struct slot *slot, const tkm_tensor *inputs) {
    char *memory = slot->memory;
    for (size_t n = 0; n < INPUT_COUNT; n++) {
        if ((uintptr_t)inputs[n].data - (uintptr_t)memory < (uint64_t)slot->capacity) {
            *slot = (struct slot){NULL, 0};
            return memory;
        }
    }
    return NULL;
}

/* Gives memory and frame words to an output whose shape follows from those of the inputs. */
static tkm_status place_output(instance *self, size_t n, int64_t *words) {
    const tkm_info *info = &OUTPUTS[n];
    struct slot *slot = &self->context.slots[SLOT_OF_OUTPUT[n]];
    for (size_t axis = 0; axis < info->rank; axis++) {
        int open = SIZE_OF_WORD[words + 1 + axis - self->frame];
        words[1 + axis] = open < 0 ? info->shape[axis] : self->sizes[open];
    }
    int64_t bytes = bytes_of(info, words + 1);
    if (bytes >= slot->capacity) {
        int64_t capacity = (bytes | (ALIGNMENT - 1)) + 1;
        free(slot->memory);
        slot->memory = aligned_alloc(ALIGNMENT, (size_t)capacity);
        slot->capacity = slot->memory ? capacity : 0;
    }
    if (bytes < 0 || !slot->memory)
        return FAIL(TKM_OUT_OF_MEMORY, "There is no memory for the output '%s'.", info->name);
    words[0] = (int64_t)slot->memory;
    return TKM_OK;
}

/* Workers inherit the CPUs of the thread that starts them, which OpenMP may have pinned. */
static int64_t first_call(instance *self, int64_t *context) {
    cpu_set_t own, allowed;
    self->has_run = 1;
    self->pinned_in = read_affinity(&own, &allowed) && !CPU_EQUAL(&own, &allowed) ? getpid() : 0;
    if (!self->pinned_in) return tk_run(context, self->frame);
    sched_setaffinity(0, sizeof allowed, &allowed);
    if (tk_pool_start) tk_pool_start((void *)context[CONTEXT_POOL]);
    int64_t status = tk_run(context, self->frame);
    sched_setaffinity(0, sizeof own, &own);
    return status;
}

static tkm_status call_code(instance *self) {
    int64_t *context = (int64_t *)&self->context;
    int is_first = !self->has_run || (self->pinned_in && self->pinned_in != getpid());
    int64_t status = is_first ? first_call(self, context) : tk_run(context, self->frame);
    if (!status) return TKM_OK;
    if (status < 0 || status > FAILURE_COUNT)
        return FAIL(TKM_INTERNAL_ERROR, "Generated code returned the status %" PRId64 ".", status);
    message[0] = 0;
    for (const struct piece *piece = FAILURES[status - 1]; piece->detail != END; piece++) {
        if (piece->text) append("%s", piece->text);
        else append("%" PRId64, context[CONTEXT_DETAILS + piece->detail]);
    }
    return TKM_BAD_INPUT;
}

static tkm_status check_cpu(void) {
    tkm_status status = TKM_OK;
    for (const struct feature *feature = FEATURES; feature->name; feature++) {
        if (has_feature(feature)) continue;
        if (status) append(", ");
        else status = FAIL(TKM_UNSUPPORTED_CPU, "The model needs CPU features that are missing: ");
        append("%s", feature->name);
    }
    if (status) append(". Export it with a --target for this machine.");
    return status;
}

/* Differs widely between instances and between processes. */
static int64_t entropy(const instance *self) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t bits = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    bits ^= (uint64_t)(uintptr_t)self << 16 ^ (uint64_t)getpid() << 40;
    return (int64_t)((bits ^ bits >> 32) * 0x9e3779b97f4a7c15 >> 8);
}

tkm_status PUBLIC(create)(int threads, instance **model) {
    if (!model) return FAIL(TKM_BAD_ARGUMENT, "The place for the new instance is NULL.");
    *model = NULL;
    if (threads < 0 || threads > MOST_THREADS)
        return FAIL(TKM_BAD_ARGUMENT, "threads must be from 0 to %d, not %d.", MOST_THREADS, threads);
    tkm_status status = check_cpu();
    if (status) return status;

    instance *self = calloc(1, sizeof *self);
    void *pool = self ? tk_pool_create(threads ? threads : THREADS ? THREADS : usable_cores()) : 0;
    if (!pool) {
        free(self);
        return FAIL(TKM_OUT_OF_MEMORY, "There is no memory for a new instance.");
    }
    self->context.words[CONTEXT_POOL] = (int64_t)pool;
    self->context.words[CONTEXT_WEIGHTS] = (int64_t)tk_weights;
    self->context.words[CONTEXT_ENTROPY] = entropy(self);
    *model = self;
    return TKM_OK;
}

const tkm_info *PUBLIC(inputs)(size_t *count) {
    if (count) *count = INPUT_COUNT;
    return INPUTS;
}

const tkm_info *PUBLIC(outputs)(size_t *count) {
    if (count) *count = OUTPUT_COUNT;
    return OUTPUTS;
}

tkm_status PUBLIC(run)(instance *self, const tkm_tensor *inputs, size_t input_count,
                       tkm_tensor *outputs, size_t output_count) {
    if (!self || (input_count && !inputs) || (output_count && !outputs))
        return FAIL(TKM_BAD_ARGUMENT, "The instance, the inputs or the outputs are NULL.");
    if (input_count != INPUT_COUNT || output_count != OUTPUT_COUNT)
        return FAIL(TKM_BAD_ARGUMENT, "The model has %d input(s) and %d output(s), not %zu and %zu.",
                    INPUT_COUNT, OUTPUT_COUNT, input_count, output_count);

    tkm_status status = TKM_OK;
    int64_t *words = self->frame;
    for (size_t n = 0; n < SIZE_COUNT; n++) self->sizes[n] = -1;
    for (size_t n = 0; n < INPUT_COUNT; words += 1 + INPUTS[n++].rank)
        if ((status = bind_input(self, n, &inputs[n], words))) return status;

    int64_t *const output_words = words;
    for (size_t n = 0; n < OUTPUT_COUNT; words += 1 + OUTPUTS[n++].rank) {
        self->borrowed[n] = set_aside_if_read(&self->context.slots[SLOT_OF_OUTPUT[n]], inputs);
        if (!status && SLOT_OF_OUTPUT[n] >= CODE_SLOT_COUNT) status = place_output(self, n, words);
    }
    if (!status) status = call_code(self);

    words = output_words;
    for (size_t n = 0; n < OUTPUT_COUNT; words += 1 + OUTPUTS[n++].rank) {
        free(self->borrowed[n]);
        if (!status)
            outputs[n] = (tkm_tensor){OUTPUTS[n].dtype, OUTPUTS[n].rank, words + 1, (void *)*words};
    }
    return status;
}

const char *PUBLIC(last_error)(void) { return message; }

void PUBLIC(destroy)(instance *self) {
    if (!self) return;
    tk_pool_destroy((void *)self->context.words[CONTEXT_POOL]);
    for (size_t n = 0; n < SLOT_COUNT; n++) free(self->context.slots[n].memory);
    free(self);
}
