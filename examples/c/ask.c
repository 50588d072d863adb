/* Asks about a picture, and prints the answer as it is made:  ask MODEL "What is this?" */
#include <omni.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 64 };

static void check(omni_status status) {
  if (status == OMNI_OK) return;
  fprintf(stderr, "ask: %s\n", omni_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) return fprintf(stderr, "usage: ask MODEL QUESTION\n"), 2;

  omni_model* model;
  check(omni_model_load(argv[1], NULL, &model));

  omni_session_options options;
  omni_session_options_init(&options, sizeof options);
  options.seed = 1;
  omni_session* session;
  check(omni_session_open(model, &options, &session));

  static uint8_t red[SIDE * SIDE * 3]; /* stands for a camera's frame */
  for (size_t byte = 0; byte < sizeof red; byte += 3) red[byte] = 255;
  omni_message* message;
  check(omni_message_create(OMNI_ROLE_USER, &message));
  check(omni_message_add_rgb(message, red, SIDE, SIDE, 0, OMNI_DEFAULT));
  check(omni_message_add_text(message, argv[2], 0));
  check(omni_session_prefill(session, message, OMNI_WHOLE));

  omni_reply_options reply;
  omni_reply_options_init(&reply, sizeof reply);
  reply.max_tokens = 100;
  check(omni_session_generate(session, &reply));
  const omni_event* event;
  while (check(omni_session_next(session, &event)), event) {
    if (event->kind == OMNI_EVENT_TEXT) fwrite(event->text, 1, event->text_size, stdout);
    fflush(stdout);
  }
  printf("\n");

  omni_message_free(message);
  omni_session_free(session);
  omni_model_free(model);
  return 0;
}
