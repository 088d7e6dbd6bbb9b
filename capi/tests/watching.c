// Metrics, the log and the recorder of the newest events, as a C program sees them. Its argument is a folder.

#include "expect.h"

typedef struct {
    int count;
    uint64_t level;
    char text[1000];
} Heard;

static void hear(const vmheap_log_message *message, void *context) {
    Heard *heard = context;
    heard->count++;
    heard->level = message->level;
    snprintf(heard->text, sizeof heard->text, "%s", message->text);
}

// Fills a new heap, frees half of it in two pieces, and asks for that half in one.
static vmheap_heap *rescue(void) {
    vmheap_options options = {.backend = VMHEAP_BACKEND_HOST, .capacity = 64 * MIB};
    vmheap_heap *heap;
    OK(vmheap_heap_create(&options, sizeof options, &heap));
    void *blocks[4];
    for (int nth = 0; nth < 4; nth++) OK(vmheap_alloc(heap, NULL, 16 * MIB, &blocks[nth]));
    OK(vmheap_free(heap, blocks[0]));
    OK(vmheap_free(heap, blocks[2]));
    OK(vmheap_alloc(heap, NULL, 32 * MIB, &blocks[0]));
    return heap;
}

static void metrics_count_a_rescue(void) {
    vmheap_heap *heap = rescue();
    vmheap_metrics metrics;
    OK(vmheap_get_metrics(heap, &metrics, sizeof metrics));
    EXPECT(metrics.rescued_requests == 1 && metrics.compactions == 1 && metrics.defrag_remapped_bytes == 32 * MIB);
    EXPECT(metrics.stalls == 5 && 0 < metrics.longest_stall_seconds);
    EXPECT(metrics.longest_stall_seconds < metrics.driver_seconds);
    FAILS(vmheap_get_metrics(heap, &metrics, 8), VMHEAP_INVALID_ARGUMENT, "sizeof(vmheap_metrics)");
    OK(vmheap_heap_destroy(heap));
}

static void the_log_goes_where_it_is_sent(void) {
    Heard heard = {0};
    OK(vmheap_log_to(VMHEAP_LOG_WARNING, hear, &heard));
    OK(vmheap_heap_destroy(rescue()));
    EXPECT(heard.count == 0);
    OK(vmheap_log_to(VMHEAP_LOG_INFO, hear, &heard));
    OK(vmheap_heap_destroy(rescue()));
    EXPECT(heard.count == 1 && heard.level == VMHEAP_LOG_INFO && strstr(heard.text, "compaction for an allocation"));

    OK(vmheap_log_to_queue(VMHEAP_LOG_INFO));
    OK(vmheap_heap_destroy(rescue()));
    vmheap_log_message message;
    EXPECT(vmheap_log_has_messages());
    OK(vmheap_log_take(VMHEAP_LOG_INFO, &message, sizeof message));
    EXPECT(heard.count == 1 && message.time > 0 && strstr(message.text, "measured stall"));
    OK(vmheap_log_take(VMHEAP_LOG_INFO, &message, sizeof message));
    EXPECT(message.text == NULL && !vmheap_log_has_messages());
    FAILS(vmheap_log_take(0, NULL, sizeof message), VMHEAP_NULL_POINTER, "vmheap_log_message");
}

static bool file_has(const char *path, const char *words) {
    char text[1000] = {0};
    FILE *file = fopen(path, "r");
    EXPECT(file && fread(text, 1, sizeof text - 1, file) > 0 && fclose(file) == 0);
    return strstr(text, words);
}

static void running_out_saves_the_newest_events(const char *folder) {
    Heard heard = {0};
    OK(vmheap_log_to(VMHEAP_LOG_WARNING, hear, &heard));
    vmheap_heap *heap = rescue();
    vmheap_recorder *recorder;
    const char *path;
    FAILS(vmheap_save_recording(heap, &path), VMHEAP_WRONG_STATE, "FLAGS_vmm_record_dir");
    FAILS(vmheap_recorder_keep_last(heap, folder, 0, &recorder), VMHEAP_INVALID_ARGUMENT, "at least one event");
    FAILS(vmheap_recorder_keep_last(heap, NULL, 2, &recorder), VMHEAP_NULL_POINTER, "folder");
    OK(vmheap_recorder_keep_last(heap, folder, 2, &recorder));
    OK(vmheap_recorder_path(recorder, &path));
    EXPECT(!file_has(path, "alloc,"));

    void *pointer;
    FAILS(vmheap_alloc(heap, NULL, 3 * MIB, &pointer), VMHEAP_OUT_OF_MEMORY, "not fragmentation: 3.00 MiB short.");
    EXPECT(file_has(path, ",33554432,") && file_has(path, "oom,,3145728") && strstr(heard.text, path));
    OK(vmheap_mark_step(heap));
    EXPECT(!file_has(path, "mark_step"));
    OK(vmheap_recorder_save(recorder));
    EXPECT(file_has(path, "mark_step"));
    OK(vmheap_recorder_finish(recorder));
    FAILS(vmheap_recorder_save(recorder), VMHEAP_UNKNOWN_POINTER, "no live recorder");
    OK(vmheap_heap_destroy(heap));
    OK(vmheap_log_to(VMHEAP_LOG_WARNING, NULL, NULL));
}

int main(int count, char **arguments) {
    EXPECT(count == 2);
    metrics_count_a_rescue();
    the_log_goes_where_it_is_sent();
    running_out_saves_the_newest_events(arguments[1]);
    return 0;
}
