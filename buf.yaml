version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  except:
    # The generated Go is internal, so its import path is no part of the protocol.
    - FILE_SAME_GO_PACKAGE
