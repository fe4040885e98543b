// Package ascend is the platform plugin for Huawei's Atlas A2 and A3 NPUs. It
// loads CANN at run time, so it builds without it, but it needs Linux and cgo.
//
// It has run only on the stand-in for CANN in the sim folder, never on an NPU.
package ascend
