/* The declarations of omni.h as 0.1.0 released it. */
#include <stddef.h>
#include <stdint.h>

enum { OMNI_DEFAULT = -1, OMNI_INPUT_RATE = 16000, OMNI_SPEECH_RATE = 24000 };

typedef int32_t omni_status;
enum {
  OMNI_OK = 0,
  OMNI_ERROR_USAGE = 1,
  OMNI_ERROR_MODEL = 2,
  OMNI_ERROR_MEDIA = 3,
  OMNI_ERROR_DEVICE = 4,
  OMNI_ERROR_CONTEXT_FULL = 5,
  OMNI_ERROR_INTERNAL = 6
};
const char* omni_version(void);
const char* omni_last_error(void);

enum { OMNI_LOG_INFO = 0, OMNI_LOG_WARNING = 1 };
typedef void (*omni_log_callback)(int32_t level, const char* message, void* user);
void omni_set_log_callback(omni_log_callback callback, void* user);

typedef struct omni_model omni_model;

typedef struct omni_model_options {
  size_t size;
  const char* quant;
  const char* device;
  int32_t threads;
  int32_t exact;
  int32_t eight_bit_cache;
  int32_t vision;
  int32_t audio;
  int32_t speech;
} omni_model_options;

void omni_model_options_init(omni_model_options* options, size_t size);
omni_status omni_model_load(const char* path, const omni_model_options* options,
                            omni_model** model);
void omni_model_free(omni_model* model);
const char* omni_model_device(const omni_model* model);
omni_status omni_model_tokenize(const omni_model* model, const char* text, int32_t special,
                                int32_t* tokens, size_t capacity, size_t* count);

typedef struct omni_voice omni_voice;
omni_status omni_voice_load(const char* path, omni_voice** voice);
omni_status omni_voice_from_clip(const float* samples, size_t count, int32_t rate,
                                 omni_voice** voice);
void omni_voice_free(omni_voice* voice);

typedef struct omni_message omni_message;

enum { OMNI_ROLE_SYSTEM = 0, OMNI_ROLE_USER = 1, OMNI_ROLE_ASSISTANT = 2 };

omni_status omni_message_create(int32_t role, omni_message** message);
void omni_message_free(omni_message* message);
void omni_message_clear(omni_message* message);
omni_status omni_message_add_text(omni_message* message, const char* text, int32_t special);
omni_status omni_message_add_rgb(omni_message* message, const uint8_t* pixels, int32_t width,
                                 int32_t height, size_t stride, int32_t max_slices);
omni_status omni_message_add_pcm(omni_message* message, const float* samples, size_t count,
                                 int32_t rate);
omni_status omni_message_add_pcm16(omni_message* message, const int16_t* samples, size_t count,
                                   int32_t rate);

typedef struct omni_session omni_session;

enum { OMNI_MODE_CHAT = 0, OMNI_MODE_STREAMING = 1, OMNI_MODE_DUPLEX = 2 };
enum { OMNI_WINDOW_OFF = 1, OMNI_WINDOW_BASIC = 2, OMNI_WINDOW_CONTEXT = 3 };
typedef struct omni_sampling {
  size_t size;
  const char* speech_attention;
  float temperature;
  float top_p;
  float repetition_penalty;
  float length_penalty;
  float listen_scale;
  float speech_temperature;
  int32_t top_k;
  int32_t repetition_window;
  int32_t min_tokens;
  int32_t listen_top_k;
  int32_t force_listen_count;
  int32_t max_unit_tokens;
  int32_t flow_steps;
  int32_t first_window;
} omni_sampling;

typedef struct omni_session_options {
  size_t size;
  const char* system;
  const omni_voice* voice;
  const omni_sampling* sampling;
  int64_t seed;
  int32_t mode;
  int32_t speak;
  int32_t context;
  int32_t max_slices;
  int32_t window;
  int32_t window_high;
  int32_t window_low;
  int32_t window_units;
  int32_t window_previous;
  int32_t image_ids;
  int32_t omni_mode;
  int32_t stream_input;
} omni_session_options;
typedef struct omni_reply_options {
  size_t size;
  const omni_sampling* sampling;
  const char* read_aloud;
  const int32_t* force_tokens;
  size_t force_token_count;
  int32_t max_tokens;
  int32_t speak;
  int32_t think;
  int32_t tts_template;
  int32_t force_listen;
  int32_t reserved;
} omni_reply_options;

void omni_sampling_init(omni_sampling* sampling, size_t size);
void omni_session_options_init(omni_session_options* options, size_t size);
void omni_reply_options_init(omni_reply_options* options, size_t size);

omni_status omni_session_open(const omni_model* model, const omni_session_options* options,
                              omni_session** session);
void omni_session_free(omni_session* session);
enum { OMNI_WHOLE = 0, OMNI_CHUNK = 1, OMNI_LAST_CHUNK = 2 };
omni_status omni_session_prefill(omni_session* session, const omni_message* message, int32_t piece);
omni_status omni_session_generate(omni_session* session, const omni_reply_options* options);

enum {
  OMNI_EVENT_TEXT = 0,
  OMNI_EVENT_REASONING = 1,
  OMNI_EVENT_SPEECH = 2,
  OMNI_EVENT_LISTEN = 3,
  OMNI_EVENT_TURN_END = 4
};
enum { OMNI_END_NATURAL = 0, OMNI_END_LIMIT = 1, OMNI_END_INTERRUPTED = 2 };
typedef struct omni_event {
  int32_t kind;
  int32_t reason;
  const char* text;
  size_t text_size;
  const int32_t* tokens;
  size_t token_count;
  const float* samples;
  size_t sample_count;
} omni_event;
typedef struct omni_stats {
  double vision, audio, prefill, decode, tts, flow, vocoder, total;
  double first_text, first_audio;
  double speech_seconds;
  int64_t context_length;
} omni_stats;

typedef struct omni_utterance {
  int32_t role;
  const char* text;
  size_t text_size;
  double start, end;
} omni_utterance;
omni_status omni_session_next(omni_session* session, const omni_event** event);
omni_status omni_session_stats(omni_session* session, const omni_stats** stats);
omni_status omni_session_transcript(omni_session* session, size_t index,
                                    const omni_utterance** line);
void omni_session_interrupt(omni_session* session);
omni_status omni_session_remember(omni_session* session, const char* note);
omni_status omni_session_reset(omni_session* session, int32_t mode);
omni_status omni_session_snapshot(omni_session* session);
omni_status omni_session_restore(omni_session* session);
omni_status omni_session_save(omni_session* session, const char* path);
omni_status omni_session_resume(const omni_model* model, const char* path, omni_session** session);
