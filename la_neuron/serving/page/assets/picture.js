// Shows a picture upright and on white, and makes the file in which the server can only see the same.
const LONGEST_SIDE = 4096; // phones refuse a larger canvas
const TURNED_BY_METADATA = /^(\xff\xd8|.PNG|RIFF)/; // JPEG, PNG and WebP. An AVIF's turn is part of decoding it
const EXIF_HEADING = /(Exif\0\0|eXIf|EXIF.{4})(?=II\*\0|MM\0\*)/s;
const XMP_ORIENTATION = /tiff:Orientation(?:="|>)(\d)/;
// A PNG or WebP with no chunk that could hold an orientation or another frame.
const PLAIN = /^(?=.PNG|RIFF)(?!.*?(eXIf|EXIF|XMP |Xt(exif|xmp|XML:|Raw profile)|acTL|ANIM))/s;
const ORIENTATION_TAG = 274;
// By EXIF orientation, the canvas transform that sets a picture upright about its centre.
const TURNS = {
  1: [1, 0, 0, 1], 2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1],
  5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0],
};

// Browsers differ on which orientations they follow, so it is hidden from them all, and `paintPicture` does the turn.
// The server may read metadata otherwise too, so `sent` leaves it no choice. Where that takes a redrawing, it is `copy`.
export async function readPicture(file) {
  const data = new DataView(await file.arrayBuffer());
  const text = new TextDecoder("latin1").decode(data); // a letter for each byte
  const stated = TURNED_BY_METADATA.test(text) && (takeExifOrientation(data, text) ?? text.match(XMP_ORIENTATION)?.[1]);
  const orientation = stated in TURNS ? Number(stated) : 1;
  const isJpeg = text.startsWith("\xff\xd8");
  const stored = new Blob([data]);
  const bitmap = { pixels: await createImageBitmap(isJpeg ? withOrientation(stored, 1) : stored), turn: TURNS[orientation] };
  if (isJpeg) return { bitmap, sent: withOrientation(file, orientation) };
  if (PLAIN.test(text)) return { bitmap, sent: file };
  const canvas = document.createElement("canvas");
  paintPicture(canvas, bitmap, Infinity);
  const png = await new Promise((resolve, reject) => canvas.toBlob((blob) => (blob ? resolve(blob) : reject())));
  return { bitmap, sent: png, copy: new File([png], `${stem(file)}-shown.png`) };
}

export const stem = (file) => file.name.replace(/\.\w+$/, "");

// Puts an EXIF segment of that one tag first, where it overrules all other metadata. As a PNG, a photo would be huge.
function withOrientation(jpeg, orientation) {
  const segment = `\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0${String.fromCharCode(orientation)}\0\0\0\0\0\0`;
  return new Blob([jpeg.slice(0, 2), Uint8Array.from(segment, (letter) => letter.charCodeAt(0)), jpeg.slice(2)]);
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
export function paintPicture(canvas, { pixels, turn }, longestSide = LONGEST_SIDE) {
  const size = turn[0] ? [pixels.width, pixels.height] : [pixels.height, pixels.width];
  const scale = Math.min(1, longestSide / Math.max(...size));
  [canvas.width, canvas.height] = size.map((side) => Math.ceil(side * scale));
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.setTransform(...turn.map((each) => each * scale), canvas.width / 2, canvas.height / 2);
  pen.drawImage(pixels, -pixels.width / 2, -pixels.height / 2);
  return size;
}
