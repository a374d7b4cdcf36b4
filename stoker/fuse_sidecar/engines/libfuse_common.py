"""What the reference engine does alike for read-only and writable mounts."""

from collections.abc import Sequence

import pyfuse3
from pyfuse3 import InodeT, RequestContext

from stoker.fuse_sidecar.engines.containment import contained
from stoker.fuse_sidecar.filesystem import FileSystem
from stoker.fuse_sidecar.writable import WritableFileSystem


class CommonOperations(pyfuse3.Operations):
    supports_dot_lookup = False
    _fs: FileSystem | WritableFileSystem

    @contained
    async def getxattr(self, inode: InodeT, name: pyfuse3.XAttrNameT, ctx: RequestContext) -> bytes:
        return await self._fs.attribute(inode, name)

    async def listxattr(self, inode: InodeT, ctx: RequestContext) -> Sequence[pyfuse3.XAttrNameT]:
        return []
