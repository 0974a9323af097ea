repo:
  namespace: hvdcpp
  api: v2.0
