// An audio worklet that cuts the microphone's sound into seconds at 16 kHz, and reports its level.

const RATE = 16000;

class Seconds extends AudioWorkletProcessor {
  second = new Float32Array(RATE);
  filled = 0;
  previous = 0;
  position = 0; // of the next output, in input samples after `previous`
  peak = 0;

  process([[input = new Float32Array(128)]]) {
    for (const sample of input) {
      for (; this.position < 1; this.position += sampleRate / RATE) {
        this.add(this.previous + (sample - this.previous) * this.position);
      }
      this.position -= 1;
      this.previous = sample;
    }
    return true;
  }

  add(sample) {
    this.second[this.filled++] = sample;
    this.peak = Math.max(this.peak, Math.abs(sample));
    if (this.filled % (RATE / 10) === 0) {
      this.port.postMessage({ level: this.peak });
      this.peak = 0;
    }
    if (this.filled === RATE) {
      this.port.postMessage({ second: this.second });
      this.filled = 0;
    }
  }
}

registerProcessor("seconds", Seconds);
