# A render farm: each frame of an outside renderer is a task with a GPU of its own, and a last step makes the movie.
# The renderer here is Mitsuba 3 (pip install mitsuba). Any command that draws one frame can take its place:
#
#   blender -b scene.blend -o {{ task.dir }}/frame -f {{ frame }} -- --cycles-device OPTIX
name: farm
reuse: true  # take identical results from your other runs; --no-reuse computes them anew

params:
  frames: 24
  size: 256
  samples: 32    # paths to a pixel
  variant: auto  # Mitsuba's back end; auto is cuda_ad_rgb on a real GPU, and else scalar_rgb

defaults: {workdir: task}  # each task starts in a folder of its own

steps:
  frame:
    sweep: {frame: {range: "{{ frames }}"}}
    run: >-
      python3 farm_frame.py {{ frame }} {{ frames }} {{ outputs.image }}
      --size {{ size }} --samples {{ samples }} --variant {{ variant }}
    outputs: {image: frame.png}
    resources: {gpus: 1, time: 5m}
    retries: 1

  movie:
    call: hpckit.apps.render:encode_frames
    args: {frames: "{{ steps.frame.image }}", out: "{{ outputs.movie }}"}
    outputs: {movie: movie.mp4}
    publish: {movie: results/farm.mp4}
    resources: {time: 10m}
