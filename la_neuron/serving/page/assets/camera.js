// Opens the camera, and asks about its newest frame, over and over. The video is never mirrored, so a frame is sent as
// it is shown, and its boxes fit.
import { ask } from "./request.js";

const INSECURE = "A browser gives the camera only to a secure page. Open this one over https, or as localhost through a tunnel.";
const FAULTS = {
  NotAllowedError: "This page has no permission to use the camera. Allow it in the browser's settings for this site, and try again.",
  NotFoundError: "No camera was found. Connect one, and try again.",
  NotReadableError: "The camera could not be started. Close any other program that uses it, and try again.",
};
const JPEG_QUALITY = 0.92;
const FRAME_MILLISECONDS = 33; // any sooner, and the same frame would be sent twice
const IDLE_MILLISECONDS = 200;
const RETRY_SECONDS = 1;

const video = document.getElementById("video");
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const videoSize = () => [video.videoWidth, video.videoHeight];

// It is released when `signal` aborts, even if that is before the user has allowed it.
export async function openCamera(signal, onLost) {
  if (!window.isSecureContext) throw new Error(INSECURE);
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    const [track] = stream.getTracks();
    if (signal.aborted) return track.stop();
    signal.addEventListener("abort", () => track.stop());
    track.addEventListener("ended", onLost, { signal });
    video.srcObject = stream;
    await video.play();
  } catch (error) {
    throw new Error(FAULTS[error.name] ?? `The camera could not be started: ${error.message}.`);
  }
}

// The frame that is shown at the moment of the call.
export function takeFrame() {
  const [width, height] = videoSize();
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new Promise((resolve) => canvas.toBlob((blob) => resolve(new File([blob], "camera.jpg")), "image/jpeg", JPEG_QUALITY));
}

// Yields each whole answer, or an `error`, until `signal` aborts. `question` gives the queries and the key, or null to wait.
export async function* watch(question, signal) {
  while (!signal.aborted) {
    const asked = !document.hidden && question();
    const [started, size] = [performance.now(), videoSize()];
    let rest = pause(asked ? FRAME_MILLISECONDS : IDLE_MILLISECONDS);
    if (asked) {
      const outcome = await answer(asked, signal).catch((error) => ({ error }));
      if (signal.aborted) return;
      if (outcome.error) rest = pause(1000 * (outcome.error.retrySeconds || RETRY_SECONDS));
      const hasTurned = String(size) !== String(videoSize());
      if (!hasTurned) yield { ...outcome, size, milliseconds: performance.now() - started };
    }
    await rest;
  }
}

async function answer({ queries, key }, signal) {
  const [frame, records] = [await takeFrame(), []];
  for await (const some of ask(frame, queries, key, signal)) records.push(...some.filter((record) => !record.detection));
  return { frame, queries, records };
}
