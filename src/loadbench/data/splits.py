from loadbench.data.formats.folder import ImageFiles as ImageFiles  # MOVED
from loadbench.data.formats.tfds import RecordShards as RecordShards  # MOVED
from loadbench.data.formats.webdataset import TarShards as TarShards  # MOVED
from loadbench.data.protocol import Split as Split  # MOVED
from loadbench.data.shards import Shard as Shard  # MOVED
