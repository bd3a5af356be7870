package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
)

// Resolve fills in the settings that are derived from others, and checks those that
// depend on each other. Load has already called it; a second call is harmless.
func (c *Config) Resolve() error {
	if c.Peer.Advertise == "" && isWildcard(c.Peer.Listen) {
		return fmt.Errorf("peer.advertise: expected the host:port that other nodes dial, since peer.listen is %s", c.Peer.Listen)
	}
	c.Peer.Advertise = cmp.Or(c.Peer.Advertise, c.Peer.Listen)
	if c.Client.Advertise == "" && isWildcard(c.Client.Listen) {
		_, port, _ := net.SplitHostPort(c.Client.Listen)
		c.Client.Advertise = net.JoinHostPort(hostOf(c.Peer.Advertise), port)
	}
	c.Client.Advertise = cmp.Or(c.Client.Advertise, c.Client.Listen)
	c.Name = cmp.Or(c.Name, c.Peer.Advertise)
	return cmp.Or(c.checkPorts(), c.checkTLS(), c.checkExposure())
}

func (c *Config) checkPorts() error {
	switch {
	case c.Client.Listen == c.Peer.Listen:
		return fmt.Errorf("peer.listen: expected another address than client.listen, got %s for both", c.Peer.Listen)
	case c.Metrics.Listen == c.Client.Listen || c.Metrics.Listen == c.Peer.Listen:
		return fmt.Errorf("metrics.listen: expected an address of its own, got %s", c.Metrics.Listen)
	case c.Metrics.Pprof && c.Metrics.Listen == "":
		return errors.New("metrics.listen: expected an address, since metrics.pprof is served there")
	case slices.Contains(c.Cluster.Seeds, c.Client.Advertise):
		return fmt.Errorf("cluster.seeds: expected peer addresses, but %s is this node's client address", c.Client.Advertise)
	}
	return nil
}

func (c *Config) checkTLS() error {
	if t := c.Client.TLS; t != (TLS{}) && (t.Cert == "" || t.Key == "") {
		return errors.New("client.tls: expected both cert and key")
	}
	if t := c.Peer.TLS; t != (TLS{}) && (t.Cert == "" || t.Key == "" || t.CA == "") {
		return errors.New("peer.tls: expected all of cert, key and ca, since nodes prove themselves to each other")
	}
	return nil
}

func (c *Config) checkExposure() error {
	const remedy = "(`flotilla init` writes certificates and configs), or set `insecure: true` on a network you trust"
	switch {
	case c.Insecure:
		return nil
	case !isLoopback(c.Peer.Listen) && !c.Peer.TLS.Enabled():
		return fmt.Errorf("peer.listen: %s is not a loopback address, and whoever reaches it could rewrite the data: "+
			"set peer.tls.cert, key and ca %s", c.Peer.Listen, remedy)
	case !isLoopback(c.Client.Listen) && !c.Client.TLS.Enabled():
		return fmt.Errorf("client.listen: %s is not a loopback address, and whoever reaches it could read and write every key: "+
			"set client.tls.cert, key and ca %s", c.Client.Listen, remedy)
	}
	return nil
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address)
	return host
}

func isWildcard(address string) bool {
	host := hostOf(address)
	return host == "" || net.ParseIP(host).IsUnspecified()
}

// isLoopback accepts only localhost and loopback IPs. It looks up no name, since DNS could change after the check.
func isLoopback(address string) bool {
	host := hostOf(address)
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}
