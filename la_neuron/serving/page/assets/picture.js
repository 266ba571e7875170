// Shows a picture as the server sees it: upright, and on white.
const LONGEST_SIDE = 4096; // phones refuse a larger canvas
const ORIENTATION_TAG = 274;
// By EXIF orientation, the canvas transform that sets a picture upright about its centre.
const TURNS = {
  1: [1, 0, 0, 1], 2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1],
  5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0],
};

// Only some browsers turn a WebP. So its EXIF is hidden from them all, and `paintPicture` turns it.
export async function uprightBitmap(file) {
  const data = new DataView(await file.arrayBuffer());
  const word = (at) => String.fromCharCode(...new Uint8Array(data.buffer.slice(at, at + 4)));
  let orientation = 1;
  for (let at = 12; word(8) === "WEBP" && at + 8 <= data.byteLength; ) {
    const length = data.getUint32(at + 4, true);
    if (word(at) === "EXIF") {
      orientation = readOrientation(data, at + (word(at + 8) === "Exif" ? 14 : 8));
      new Uint8Array(data.buffer).fill(0, at + 8, at + 8 + length);
    }
    at += 8 + length + (length % 2);
  }
  return { pixels: await createImageBitmap(new Blob([data])), turn: TURNS[orientation] ?? TURNS[1] };
}

function readOrientation(data, start) {
  try {
    const isLittleEndian = data.getUint8(start) === "I".charCodeAt(0);
    const short = (at) => data.getUint16(at, isLittleEndian);
    const directory = start + data.getUint32(start + 4, isLittleEndian);
    const entries = Array.from({ length: short(directory) }, (_, index) => directory + 2 + 12 * index);
    const entry = entries.find((at) => short(at) === ORIENTATION_TAG);
    return entry ? short(entry + 8) : 1;
  } catch {
    return 1; // the server ignores damaged metadata too
  }
}

// Returns the upright width and height, which the canvas may be smaller than.
export function paintPicture(canvas, { pixels, turn }) {
  const size = turn[0] ? [pixels.width, pixels.height] : [pixels.height, pixels.width];
  const scale = Math.min(1, LONGEST_SIDE / Math.max(...size));
  [canvas.width, canvas.height] = size.map((side) => Math.ceil(side * scale));
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.setTransform(...turn.map((each) => each * scale), canvas.width / 2, canvas.height / 2);
  pen.drawImage(pixels, -pixels.width / 2, -pixels.height / 2);
  pixels.close();
  return size;
}
