//go:build !linux

package numa

// OS returns nil: only Linux reports nodes, and without several [Plan] needs no System.
func OS() System { return nil }
