// Shows a picture as the server sees it: upright, and on white.
const LONGEST_SIDE = 4096; // phones refuse a larger canvas
const TURNED_BY_METADATA = /^(\xff\xd8|.PNG|RIFF)/; // JPEG, PNG and WebP. An AVIF's turn is part of decoding it
const EXIF_HEADING = /(Exif\0\0|eXIf|EXIF.{4})(?=II\*\0|MM\0\*)/s;
const XMP_ORIENTATION = /tiff:Orientation(?:="|>)(\d)/;
const ORIENTATION_TAG = 274;
// By EXIF orientation, the canvas transform that sets a picture upright about its centre.
const TURNS = {
  1: [1, 0, 0, 1], 2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1],
  5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0],
};

// Browsers differ on which orientations they follow, so it is hidden from them all, and `paintPicture` does the turn.
export async function uprightBitmap(file) {
  const data = new DataView(await file.arrayBuffer());
  const text = new TextDecoder("latin1").decode(data); // a letter for each byte
  const orientation = TURNED_BY_METADATA.test(text) && (takeExifOrientation(data, text) ?? text.match(XMP_ORIENTATION)?.[1]);
  return { pixels: await createImageBitmap(new Blob([data])), turn: TURNS[orientation] ?? TURNS[1] };
}

// Returns it, if there is one, and leaves `data` marked as upright.
function takeExifOrientation(data, text) {
  try {
    const { index, 0: heading } = text.match(EXIF_HEADING);
    const start = index + heading.length;
    const isLittleEndian = text[start] === "I";
    const short = (at) => data.getUint16(at, isLittleEndian);
    const directory = start + data.getUint32(start + 4, isLittleEndian);
    const entries = Array.from({ length: short(directory) }, (_, index) => directory + 2 + 12 * index);
    const entry = entries.find((at) => short(at) === ORIENTATION_TAG);
    if (!entry) return null;
    const orientation = short(entry + 8);
    data.setUint16(entry + 8, 1, isLittleEndian);
    return orientation;
  } catch {
    return null; // it has no EXIF, or it is damaged, which the server ignores too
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
