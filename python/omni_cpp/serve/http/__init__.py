"""What every route stands on: the guard, streamed responses and WebSockets."""
