"""Writes small PDFs, TIFFs and videos."""

from PIL import Image

from tests.support.recorded import SAMPLE


def write_pages(path, images, **options):
    """A PDF (at 150 dpi) or a TIFF, as the path's suffix says."""
    images[0].save(path, save_all=True, append_images=images[1:], **{"resolution": 150} | options)
    return path


def write_video_that_loses_frames(path, images):
    """Ten frames a second, of which those at 2.5 and 2.6 s cannot be decoded."""
    import av

    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=10, options={"g": "10", "bf": "0", "sc_threshold": "0"})
        stream.width, stream.height = images[0].size
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_image(image)))
        video.mux(stream.encode())
    with av.open(str(path)) as video:
        starts = [packet.pos for packet in video.demux(video=0)][25:27]
    with path.open("r+b") as file:
        for start in starts:
            file.seek(start)
            file.write(b"\x7f\xff\xff\xff")
    return path


def write_video(path, images, rate=10, degrees=0, mirrored=False, codec="mpeg4"):
    """A player turns it by `degrees` anticlockwise, then mirrors it."""
    import av

    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate=rate)
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.codec_context.bit_rate = 4_000_000
        if degrees or mirrored:
            stream.set_display_rotation(degrees, hflip=mirrored)
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_image(image)))
        video.mux(stream.encode())
    return path


def greys(count, size=(64, 48)):
    """Image n has the grey level 20 n."""
    return [Image.new("RGB", size, (20 * index,) * 3) for index in range(count)]


def grey_index(image):
    return round(image.getpixel((image.width // 2, image.height - 4))[1] / 20)


LEFT, TOP = 1500, 700


def with_sample():
    """A large picture that holds the sample, and where."""
    sample, scene = Image.open(SAMPLE).convert("RGB"), Image.new("RGB", (2400, 1600), "grey")
    scene.paste(sample, (LEFT, TOP))
    return scene, (LEFT, TOP, LEFT + sample.width, TOP + sample.height)
