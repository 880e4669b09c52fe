"""VTK's side of the ray marching: its fixed-point mapper, the fastest it has for a CPU.

The mapper's stages are called one by one, which needs no OpenGL and spares it the time to show the picture.
"""

import ctypes
import json
import sys
import time
from typing import Any

import numpy as np
import vtkmodules.vtkRenderingVolumeOpenGL2  # noqa: F401  (the mapper cannot be made without it)
from vtkmodules import vtkRenderingCore as core
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData, vtkPiecewiseFunction
from vtkmodules.vtkRenderingOpenGL2 import vtkGenericOpenGLRenderWindow
from vtkmodules.vtkRenderingVolume import vtkFixedPointVolumeRayCastMapper


class Scene:
    def __init__(self, name: str, dtype: str, size: int, step: float, threads: int, light: list[float] | None) -> None:
        """The volume's values run from 0 to 1. Whole numbers are the mapper's native input.

        `light` is the ambient and the diffuse part, if it is shaded.
        """
        values, table = np.load(f"{name}.npy"), np.load(f"{name}-table.npy")[:-1]
        top = 1 if dtype == "f4" else min(np.iinfo(dtype).max, 2**15 - 1)
        self.values = (values * top + (0.5 if top > 1 else 0)).astype(dtype)
        self.image = vtkImageData()
        self.image.SetDimensions(values.shape[::-1])
        self.image.GetPointData().SetScalars(numpy_to_vtk(self.values.ravel()))
        colours, opacity = core.vtkColorTransferFunction(), vtkPiecewiseFunction()
        for value, row in zip(np.linspace(0, top, len(table)), table, strict=True):
            colours.AddRGBPoint(value, *row[:3])
            opacity.AddPoint(value, row[3])
        self.mapper, self.volume = vtkFixedPointVolumeRayCastMapper(), core.vtkVolume()
        self.mapper.SetInputData(self.image)
        self.mapper.SetAutoAdjustSampleDistances(0)
        self.mapper.SetIntermixIntersectingGeometry(0)
        self.mapper.SetSampleDistance(step)
        self.mapper.SetNumberOfThreads(threads)
        self.volume.SetMapper(self.mapper)
        look = self.volume.GetProperty()
        look.SetColor(colours)
        look.SetScalarOpacity(opacity)
        look.SetScalarOpacityUnitDistance(step)
        look.SetInterpolationTypeToLinear()
        self.size, self.renderer, self.window = size, core.vtkRenderer(), vtkGenericOpenGLRenderWindow()
        self.window.AddRenderer(self.renderer)
        self.window.SetSize(size, size)
        self.renderer.AddVolume(self.volume)
        self.lamp = core.vtkLight()
        self.lamp.SetAmbientColor(1, 1, 1)
        self.renderer.AddLight(self.lamp)
        if light:
            look.ShadeOn()
            look.SetAmbient(light[0])
            look.SetDiffuse(light[1])
            look.SetSpecular(0)

    def render(self, view: dict[str, Any]) -> float:
        camera, centre = self.renderer.GetActiveCamera(), np.array(self.image.GetCenter())
        camera.ParallelProjectionOn()
        camera.SetFocalPoint(*centre)
        camera.SetPosition(*(centre - 1000 * np.array(view["forward"][::-1])))
        camera.SetViewUp(*-np.array(view["down"][::-1]))
        camera.SetParallelScale(view["pixel"] * self.size / 2)
        camera.SetClippingRange(500, 1500)
        self.lamp.SetFocalPoint(*centre)
        self.lamp.SetPosition(*camera.GetPosition())
        began = time.perf_counter()
        image, stage = self.image, (self.renderer, self.volume)
        self.mapper.PerImageInitialization(*stage, 0, image.GetOrigin(), image.GetSpacing(), image.GetExtent())
        self.mapper.PerVolumeInitialization(*stage)
        self.mapper.PerSubVolumeInitialization(*stage, 0)
        self.mapper.RenderSubVolume()
        return time.perf_counter() - began

    def picture(self) -> Any:
        """Red, green and blue over black, from the top row down."""
        cast = self.mapper.GetRayCastImage()
        (width, height), (columns, rows), (x, y) = (
            cast.GetImageMemorySize(),
            cast.GetImageInUseSize(),
            cast.GetImageOrigin(),
        )
        address = int(cast.GetImage().split("_")[1], 16)
        pixels = np.frombuffer(ctypes.string_at(address, 8 * width * height), np.uint16).reshape(height, width, 4)
        picture = np.zeros((self.size, self.size, 3), np.float32)
        picture[y : y + rows, x : x + columns] = pixels[:rows, :columns, :3] / (2**15 - 1)
        return picture[::-1]


scenes: dict[str, Scene] = {}
for line in sys.stdin:
    request = json.loads(line)
    if (key := json.dumps(request["scene"])) not in scenes:
        scenes[key] = Scene(**request["scene"])
    if request.get("fresh"):
        scenes[key].image.GetPointData().GetScalars().Modified()
    taken = scenes[key].render(request["view"])
    if request.get("save"):
        np.save("vtk.npy", scenes[key].picture())
    print(json.dumps(taken), flush=True)
