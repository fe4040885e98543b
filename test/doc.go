// Package test holds the tests of the whole: the host, the protocol and the real
// platforms together, against transformers.
package test
