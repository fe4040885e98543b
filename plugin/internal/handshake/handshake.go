// Package handshake holds what the client and the server must agree on before
// their first call, whatever the revision.
package handshake

import (
	"fmt"
	"strconv"
	"strings"

	goplugin "github.com/hashicorp/go-plugin"
)

const (
	// CookieEnv holds Cookie in a process that a host started.
	CookieEnv = "BELAY_PLUGIN_COOKIE"
	// Cookie tells a plugin that it was not run by hand. It is no secret.
	Cookie = "on-belay"
	// LifelineEnv numbers a pipe that reaches EOF when the host is gone.
	LifelineEnv = "BELAY_PLUGIN_LIFELINE_FD"
	// AttachEnv is where a user puts an [Attachment] for the host.
	AttachEnv = "BELAY_PLUGIN_ATTACH"
	// Greeting starts the line before go-plugin's own, and the plugin's revisions
	// end it. go-plugin reports one revision, and tolerates no earlier output.
	Greeting = "belay-platform revisions "
	// PluginName is the one entry of each go-plugin set.
	PluginName = "platform"
)

// Config returns go-plugin's part of the handshake.
func Config() goplugin.HandshakeConfig {
	return goplugin.HandshakeConfig{MagicCookieKey: CookieEnv, MagicCookieValue: Cookie}
}

// FormatRevisions writes a set of revisions as "1,2,3".
func FormatRevisions(revisions []int) string {
	words := make([]string, len(revisions))
	for i, r := range revisions {
		words[i] = strconv.Itoa(r)
	}
	return strings.Join(words, ",")
}

// ParseRevisions is the inverse of [FormatRevisions].
func ParseRevisions(s string) ([]int, error) {
	var revisions []int
	for word := range strings.SplitSeq(s, ",") {
		r, err := strconv.Atoi(strings.TrimSpace(word))
		if err != nil || r < 1 {
			return nil, fmt.Errorf("%q is not a list of revisions such as 1,2", s)
		}
		revisions = append(revisions, r)
	}
	return revisions, nil
}

// Attachment tells a host how to reach a plugin that it did not start.
type Attachment struct {
	PID       int
	Revisions []int
	Socket    string
}

func (a Attachment) String() string {
	return fmt.Sprintf("%d:%s:%s", a.PID, FormatRevisions(a.Revisions), a.Socket)
}

// ParseAttachment is the inverse of [Attachment.String].
func ParseAttachment(s string) (Attachment, error) {
	if parts := strings.SplitN(s, ":", 3); len(parts) == 3 {
		pid, pidErr := strconv.Atoi(parts[0])
		revisions, err := ParseRevisions(parts[1])
		if pidErr == nil && err == nil {
			return Attachment{PID: pid, Revisions: revisions, Socket: parts[2]}, nil
		}
	}
	return Attachment{}, fmt.Errorf("%s is %q, not the PID:REVISIONS:SOCKET that a plugin prints with --debug", AttachEnv, s)
}
