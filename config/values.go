package config

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
)

// value parses the text of one setting, from the file or the environment, into its field of Config.
type value struct {
	expected string
	// set reports whether the text was acceptable. If not, the field is undefined.
	set    func(text string) bool
	isPath bool // a relative path in the config file is resolved against that file's directory
	isList bool // may be a YAML sequence, whose items are joined with commas for set
}

// optional lets empty text leave the field unset.
func optional(v value) value {
	set := v.set
	v.set = func(text string) bool { return text == "" || set(text) }
	return v
}

func isPrintable(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
}

func label(field *string) value {
	return value{expected: "at most 255 bytes of printable text", set: func(text string) bool {
		*field = text
		return isPrintable(text) && len(text) <= 255
	}}
}

func filePath(field *string) value {
	return value{expected: "a path (~ and $VARIABLES are not expanded)", isPath: true, set: func(text string) bool {
		*field = text
		return isPrintable(text) && !strings.ContainsAny(text[:1], "~$") // unexpanded, ~/data would make a folder named "~"
	}}
}

func choice[T any](field *T, expected string, choices map[string]T) value {
	return value{expected: expected, set: func(text string) (ok bool) {
		*field, ok = choices[strings.ToLower(text)]
		return ok
	}}
}

func boolean(field *bool) value {
	return choice(field, "true or false", map[string]bool{
		"true": true, "yes": true, "on": true, "1": true,
		"false": false, "no": false, "off": false, "0": false,
	})
}

func count(field *int, least, most int) value {
	return value{expected: fmt.Sprintf("a whole number from %d to %d", least, most), set: func(text string) bool {
		n, err := strconv.Atoi(text)
		*field = n
		return err == nil && least <= n && n <= most
	}}
}

func size(field *int64) value {
	return value{expected: "a size of at least 1KiB, such as 64MiB or 1.5GB", set: func(text string) bool {
		n, err := humanize.ParseBytes(text)
		*field = int64(n)
		// Commas are refused because ParseBytes drops them, and would read 1,5GB as 15GB.
		return err == nil && !strings.Contains(text, ",") && 1<<10 <= n && n <= math.MaxInt64
	}}
}

func interval(field *time.Duration) value {
	return value{expected: "a duration of at least 1ms with a unit (ms, s, m or h), such as 90s or 24h", set: func(text string) bool {
		d, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
		*field = d
		return err == nil && d >= time.Millisecond
	}}
}

func intervalOrZero(field *time.Duration) value {
	positive := interval(field)
	return value{expected: "0, or " + positive.expected, set: func(text string) bool {
		d, err := time.ParseDuration(text)
		return (err == nil && d == 0) || positive.set(text)
	}}
}

var hostName = regexp.MustCompile(`^[a-z0-9_][a-z0-9_.-]*$`)

// parseAddress returns host:port in one spelling, so that nodes can compare
// their seed lists as text. The host may be empty.
func parseAddress(text string) (string, bool) {
	host, portText, err := net.SplitHostPort(text)
	if err != nil {
		return "", false
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return "", false
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		host = ip.String()
	} else if host = strings.ToLower(host); host != "" && !hostName.MatchString(host) {
		return "", false
	}
	return net.JoinHostPort(host, strconv.FormatUint(port, 10)), true
}

func listenAddress(field *string) value {
	return value{expected: "host:port with no scheme, such as 127.0.0.1:2379", set: func(text string) (ok bool) {
		*field, ok = parseAddress(text)
		return ok
	}}
}

func dialAddress(field *string) value {
	return value{expected: "a host:port that others can dial, with no scheme, such as 10.0.0.1:2380", set: func(text string) (ok bool) {
		*field, ok = parseAddress(text)
		return ok && !isWildcard(*field)
	}}
}

func dialAddresses(field *[]string) value {
	const expected = "a list of up to 256 different host:port addresses with no scheme, such as [10.0.0.1:2380, 10.0.0.2:2380]"
	return value{expected: expected, isList: true, set: func(text string) bool {
		for item := range strings.SplitSeq(text, ",") {
			var address string
			if !dialAddress(&address).set(strings.TrimSpace(item)) || slices.Contains(*field, address) || len(*field) == maxListLength {
				return false
			}
			*field = append(*field, address)
		}
		return true
	}}
}
