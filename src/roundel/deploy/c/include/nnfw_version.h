#ifndef ROUNDEL_NNFW_VERSION_H
#define ROUNDEL_NNFW_VERSION_H

/* The release of ONE whose API this is, as 0xMMmmmmPP: 1.30.0. */
#define NNFW_VERSION 0x01001e00

#endif
