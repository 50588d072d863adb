/* A duplex call between two pipes. Sound comes in as 16-bit mono at 16 kHz, speech goes out as
 * 32-bit floats at 24 kHz, and each second's tokens and words go to stderr:
 *
 *   arecord -q -t raw -f S16_LE -r 16000 | call MODEL [VOICE] | aplay -q -f FLOAT_LE -r 24000
 *
 * With EXACT in the environment, it computes in float32.
 */
#include <omni.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

static void check(omni_status status) {
  if (status == OMNI_OK) return;
  fprintf(stderr, "call: %s\n", omni_last_error());
  exit(1);
}

static void print_notice(int32_t level, const char* message, void* file) {
  if (level >= OMNI_LOG_WARNING) fprintf(file, "call: %s\n", message);
}

static void answer(omni_session* session, int second) {
  const omni_event* event;
  check(omni_session_generate(session, NULL));
  while (check(omni_session_next(session, &event)), event) {
    if (event->kind == OMNI_EVENT_TEXT) {
      fprintf(stderr, "second %d, tokens", second);
      for (size_t i = 0; i < event->token_count; ++i) fprintf(stderr, " %d", (int)event->tokens[i]);
      fprintf(stderr, ": %s\n", event->text);
    } else if (event->kind == OMNI_EVENT_SPEECH && event->sample_count > 0) {
      fwrite(event->samples, sizeof(float), event->sample_count, stdout);
      fflush(stdout);
    }
  }
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) return fprintf(stderr, "usage: call MODEL [VOICE]\n"), 2;
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
#endif
  omni_set_log_callback(print_notice, stderr);

  omni_model_options parts;
  omni_model_options_init(&parts, sizeof parts);
  parts.vision = 0;
  parts.exact = getenv("EXACT") != NULL;
  omni_model* model;
  check(omni_model_load(argv[1], &parts, &model));
  omni_voice* voice = NULL;
  if (argc == 3) check(omni_voice_load(argv[2], &voice));

  omni_session_options options;
  omni_session_options_init(&options, sizeof options);
  options.mode = OMNI_MODE_DUPLEX;
  options.voice = voice;
  options.seed = 1;
  omni_session* session;
  check(omni_session_open(model, &options, &session));

  omni_message* message;
  check(omni_message_create(OMNI_ROLE_USER, &message));
  static int16_t sound[OMNI_INPUT_RATE];
  for (int second = 0; fread(sound, sizeof sound, 1, stdin) == 1; ++second) {
    omni_message_clear(message);
    check(omni_message_add_pcm16(message, sound, OMNI_INPUT_RATE, OMNI_INPUT_RATE));
    check(omni_session_prefill(session, message, OMNI_WHOLE));
    answer(session, second);
  }

  omni_message_free(message);
  omni_session_free(session);
  omni_voice_free(voice);
  omni_model_free(model);
  return 0;
}
